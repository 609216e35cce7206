"""Writing the log with its features, one row an impression."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clickloom_featurestore.ahead import ahead
from clickloom_featurestore.durable import replacing
from clickloom_featurestore.families import text_fields
from clickloom_featurestore.history import History, open_history
from clickloom_featurestore.live_model import LiveModel
from clickloom_featurestore.project import Project
from clickloom_models.click.model import ClickModel
from clickloom_models.errors import ClickloomError


def _tables(history: History, model: ClickModel | None) -> Iterator[pa.Table]:
    for impressions, features in history.logged():
        table = impressions.select(
            pl.col("time_us").cast(pl.Datetime("us", "UTC")).alias("timestamp"),
            "position",
            *text_fields(history.project.settings.attributes),
            clicked=pl.col("click_us").is_not_null(),
        )
        columns = dict(zip(features.names, features.values, strict=True))
        if model is not None:
            rows = features.for_model()
            columns.update(zip(*model.derived(rows), strict=True))
            columns["click_probability"] = model.predict(rows)
        table = table.hstack([pl.Series(*column, nan_to_null=True) for column in columns.items()])
        yield table.to_arrow(compat_level=pl.CompatLevel.oldest())


def export(project: Project, path: Path, *, predict: bool = False) -> int:
    """Write a Parquet file in time order, and return its number of rows."""
    live = LiveModel(project.models).current() if predict else None
    if predict and live is None:
        raise ClickloomError("There is no model to predict with. Run `clickloom train` first.")
    with (
        open_history(project) as history,
        closing(ahead(_tables(history, live[1] if live else None))) as tables,
        replacing(path) as draft,
    ):
        if (first := next(tables, None)) is None:
            raise ClickloomError("There are no impressions yet. Run `clickloom ingest FILE` first.")
        texts = list(text_fields(project.settings.attributes))
        options = {"use_dictionary": texts, "write_statistics": ["timestamp"], "compression": "lz4"}
        rows = 0
        with pq.ParquetWriter(draft, first.schema, **options) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
                rows += len(table)
        return rows
