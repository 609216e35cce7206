"""Reading the log for Feast. It imports no Feast, so that a forked process reads it quickly."""

import pandas as pd
import polars as pl

from clickloom_featurestore.concurrency.forks import fork_safe
from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.features.retrieval import retrieve
from clickloom_featurestore.features.selection import KEYS, Selection
from clickloom_featurestore.log.reader import END_OF_TIME_US
from clickloom_featurestore.log.tables import CATALOGUE, IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_models.jit import Array
from clickloom_models.text.normalize import normalize_column


@fork_safe
def past_values(
    project: Project, requests: list[tuple[Selection, dict[str, list[str]]]], times_us: Array
) -> list[Array]:
    """Each feature of each selection, for the rows of the fields that go with it."""
    values = list[Array]()
    with open_history(project) as history:
        for selection, texts in requests:
            fields = pl.DataFrame(texts, dict.fromkeys(texts, pl.String))
            fields = fields.select(pl.all().str.strip_chars())
            values.extend(retrieve(history, selection, fields, times_us))
    return values


@fork_safe
def logged_impressions(
    project: Project, start_us: int, stop_us: int, time_column: str
) -> pd.DataFrame:
    """The keys and time of each impression, in time order."""
    time = pl.col("time_us").cast(pl.Datetime("us", "UTC")).alias(time_column)
    with open_history(project) as history:
        rows = history.log.between(IMPRESSIONS, start_us, stop_us)
        rows = rows.sort("time_us", maintain_order=True)
        return rows.select(pl.col(KEYS).fill_null(""), time).collect().to_pandas()


@fork_safe
def logged_keys(project: Project, keys: list[str], stop_us: int) -> pd.DataFrame:
    """Each combination of these keys that was logged earlier.

    A stock store does not normalize, so a query comes as it was typed, and in its normal form.
    """
    tables = (IMPRESSIONS, CATALOGUE) if keys == ["ad_id"] else (IMPRESSIONS,)
    with open_history(project) as history:
        scans = (history.log.between(t, -END_OF_TIME_US, stop_us).select(keys) for t in tables)
        found = pl.concat(scans).fill_null("").unique().collect(engine="streaming")
    if "query" in keys:
        normal = found.with_columns(normalize_column(found["query"]))
        found = pl.concat([found, normal]).unique()
    return found.to_pandas()
