"""What the log says about traffic and clicks, in bounded memory."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from clickloom_featurestore.labels import Labels
from clickloom_featurestore.log.reader import END_OF_TIME_US, Log
from clickloom_featurestore.log.tables import CLICKS, IMPRESSIONS
from clickloom_models.jit import Array
from clickloom_workers.pipeline.click_outages import is_labelled

_MINUTE_US = 60_000_000
_STEPS = {1: "minute", 10: "10 minutes", 60: "hour", 360: "6 hours"}
_MOST_STEPS = 240
_LATEST_ROWS = 500_000
_TEXT_LENGTH = 100
_POSITIONS, _TOP = 10, 8


@dataclass(frozen=True, slots=True)
class Timeline:
    step: str
    step_us: int
    starts_us: Array
    impressions: Array
    clicks: Array  # at their impression's time


@dataclass(frozen=True, slots=True)
class Latest:
    """The last impressions to arrive, without those whose label is still open or unknown."""

    impressions: int
    delays_s: Array
    positions: pl.DataFrame  # these three have `impressions` and `clicks`
    queries: pl.DataFrame  # these two have `coec`
    ads: pl.DataFrame


def read_timeline(log: Log) -> Timeline | None:
    """The newest 60 days at most. Only the column of times is read."""
    if not (segments := log.manifest.table(IMPRESSIONS).segments):
        return None
    first_us, last_us = min(s.min_us for s in segments), max(s.max_us for s in segments)
    last_us = max(min(last_us, log.manifest.newest_us), first_us)  # later rows are outliers
    fitting = (each for each in _STEPS if last_us - first_us < each * _MINUTE_US * _MOST_STEPS)
    minutes = next(fitting, max(_STEPS))
    step_us = minutes * _MINUTE_US
    steps = np.arange(first_us // step_us, last_us // step_us + 1)[-_MOST_STEPS:]

    def counts(table: str) -> Array:
        rows = log.between(table, int(steps[0]) * step_us, last_us + 1)
        found = rows.group_by(pl.col("time_us") // step_us).len().collect(engine="streaming")
        return np.bincount(found["time_us"] - steps[0], found["len"], len(steps))

    return Timeline(_STEPS[minutes], step_us, steps * step_us, counts(IMPRESSIONS), counts(CLICKS))


def read_latest(log: Log, labels: Labels) -> Latest:
    stop = log.manifest.table(IMPRESSIONS).stop
    rows = (
        log.numbered(IMPRESSIONS, stop - _LATEST_ROWS, stop)
        .filter(pl.col("time_us") < labels.closed_us)
        .select(
            "time_us", "id", "position", "ad_id", pl.col("query", "title").str.head(_TEXT_LENGTH)
        )
        .collect(engine="streaming")
    )
    rows = rows.filter(is_labelled(labels.unlabelled, rows["time_us"].to_numpy()))
    first_us = int(rows["time_us"].to_numpy().min(initial=END_OF_TIME_US))
    later = log.between(CLICKS, first_us, labels.closed_us).select("id", "click_us")
    clicks = later.filter(pl.col("id").is_in(rows["id"].implode())).collect(engine="streaming")
    clicked = pl.col("click_us").is_not_null()
    rows = rows.join(clicks, on="id", how="left", maintain_order="left")
    rows = rows.with_columns(expected=clicked.mean().over("position"))
    counts = {"impressions": pl.len(), "clicks": clicked.sum()}

    def top(column: str, *others: pl.Expr) -> pl.DataFrame:
        coec = (clicked.sum() / pl.col("expected").sum()).fill_nan(None)
        each = rows.drop_nulls(column).group_by(column).agg(*others, **counts, coec=coec)
        return each.sort("impressions", column, descending=[True, False]).head(_TOP)

    return Latest(
        len(rows),
        ((rows["click_us"] - rows["time_us"]).drop_nulls() / 1e6).to_numpy(),
        rows.filter(pl.col("position") <= _POSITIONS).group_by("position").agg(**counts),
        top("query"),
        top("ad_id", pl.col("title").drop_nulls().last()),
    )
