"""Our views' values for a table of entity rows, and the entity rows that the log holds."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from clickloom_featurestore.feast_plugin.passes import Passes
from clickloom_featurestore.feast_plugin.request import to_texts
from clickloom_featurestore.feast_plugin.source import TIMESTAMP
from clickloom_featurestore.history import History
from clickloom_featurestore.log.reader import END_OF_TIME_US
from clickloom_featurestore.log.tables import CATALOGUE, IMPRESSIONS
from clickloom_featurestore.retrieval import retrieve
from clickloom_featurestore.selection import KEYS
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_models.text.normalize import normalize_column


def to_microseconds(moments: pd.Series) -> Array:
    """Rounded up, so that an event is earlier than the result if it is earlier than the moment."""
    if (nulls := moments.isna().to_numpy()).any():
        raise ClickloomError(
            f"{moments.name} is null in entity row {nulls.argmax()}. Give every row a time."
        )
    return moments.dt.ceil("us").dt.as_unit("us").astype(np.int64).to_numpy()


def own_columns(
    history: History, passes: Passes, entities: pd.DataFrame, times_us: Array
) -> dict[str, pa.Array]:
    parts = []
    for sources, selection in passes.passes:
        given = {field: name for field, name in sources.items() if name in entities}
        fields = pl.DataFrame({field: _texts(entities[name]) for field, name in given.items()})
        parts.append(retrieve(history, selection, fields, times_us))
    computed = [row for part in parts for row in part]
    columns = [pa.array(computed[row], from_pandas=True) for row in passes.rows]
    for at in passes.whole_numbers:
        columns[at] = columns[at].cast(pa.int64())
    return dict(zip(passes.outputs, columns, strict=True))


def _texts(column: pd.Series) -> pl.Series:
    values = column.astype(object).where(column.notna(), "").tolist()
    texts = to_texts(str(column.name), values, optional=True)
    return pl.Series(texts, dtype=pl.String).str.strip_chars()


def logged_impressions(history: History, start_us: int, stop_us: int) -> pd.DataFrame:
    """The keys and time of each impression, in time order."""
    rows = history.log.between(IMPRESSIONS, start_us, stop_us).sort("time_us", maintain_order=True)
    time = pl.col("time_us").cast(pl.Datetime("us", "UTC")).alias(TIMESTAMP)
    return rows.select(pl.col(KEYS).fill_null(""), time).collect().to_pandas()


def logged_keys(history: History, keys: list[str], stop_us: int) -> pd.DataFrame:
    """Each combination of these keys that was logged earlier.

    A stock store does not normalize, so a query comes as it was typed, and in its normal form.
    """
    tables = (IMPRESSIONS, CATALOGUE) if keys == ["ad_id"] else (IMPRESSIONS,)
    scans = (history.log.between(name, -END_OF_TIME_US, stop_us).select(keys) for name in tables)
    found = pl.concat(scans).fill_null("").unique().collect(engine="streaming")
    if "query" in keys:
        normal = found.with_columns(normalize_column(found["query"]))
        found = pl.concat([found, normal]).unique()
    return found.to_pandas()
