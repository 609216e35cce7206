"""How far back the log reaches, and which events come too late for it.

Time is cut into steps, and only steps with traffic count towards retention, so a pause does not age
the log. Nor do timestamp outliers. The horizon depends on the sequence of events, not on batches,
so replicas that read one topic agree on every event.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.log.manifest import Horizon
from clickloom_featurestore.log.reader import END_OF_TIME_US, Log
from clickloom_featurestore.log.stream_time import count_before_outliers, usual_traffic
from clickloom_featurestore.log.tables import IMPRESSIONS, REJECT_SCHEMA
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.jit import Array
from clickloom_models.units import datetime_of
from clickloom_workers.events.batch import Kind

STEPS = 16  # in the retention period
_SPARE_STEPS = 2  # the newest has only begun, and another may be a wrong clock's
_QUIET = 100  # a step with this many times less than the usual traffic does not count
_REVIEW_EVERY = 512  # impression events
TOO_OLD = "older than retention"


class Admitted(NamedTuple):
    events: pl.DataFrame
    horizons_us: Array  # as it stood at each of those
    rejects: pl.DataFrame
    horizon: Horizon


def resumed(log: Log, settings: Settings) -> Horizon:
    """The stored horizon, taken afresh from the log if the setting has changed."""
    horizon, step_us = log.manifest.horizon, settings.retention.log.us // STEPS
    if step_us == horizon.step_us:
        return horizon
    if not step_us:
        return Horizon(time_us=horizon.time_us)
    steps = log.between(IMPRESSIONS, horizon.time_us, END_OF_TIME_US)
    counts = steps.group_by(pl.col("time_us") // step_us).len().collect(engine="streaming")
    traffic = dict(counts.iter_rows())
    return _reviewed(Horizon(time_us=horizon.time_us, step_us=step_us, traffic=traffic), settings)


def admit(events: pl.DataFrame, horizon: Horizon, settings: Settings) -> Admitted:
    times_us, kinds = events["time_us"].to_numpy(), events["kind"].to_numpy()
    horizons_us = np.full(len(events), horizon.time_us)
    shown = np.flatnonzero(kinds == Kind.IMPRESSION) if horizon.step_us else np.zeros(0, int)
    while len(shown):
        part, shown = np.split(shown, [_REVIEW_EVERY - horizon.unreviewed])
        steps, counts = np.unique(times_us[part] // horizon.step_us, return_counts=True)
        traffic = Counter(horizon.traffic)
        traffic.update(dict(zip(steps.tolist(), counts.tolist(), strict=True)))
        horizon = replace(horizon, traffic=dict(traffic), unreviewed=horizon.unreviewed + len(part))
        if horizon.unreviewed == _REVIEW_EVERY:
            horizon = _reviewed(horizon, settings)
            if horizon.time_us > horizons_us[-1]:
                horizons_us[part[-1] + 1 :] = horizon.time_us
    # An event within a window of the horizon could be the click of an impression beyond it.
    old = (times_us < horizons_us + settings.join.window.us) & (kinds != Kind.AD)
    if not old.any():
        return Admitted(events, horizons_us, pl.DataFrame(schema=REJECT_SCHEMA), horizon)
    rejects = _dead_letters(events.filter(old), int(horizons_us[old][0]) + settings.join.window.us)
    return Admitted(events.filter(~old), horizons_us[~old], rejects, horizon)


def _reviewed(horizon: Horizon, settings: Settings) -> Horizon:
    time_us, step_us = horizon.time_us, horizon.step_us
    traffic = {step: n for step, n in horizon.traffic.items() if (step + 1) * step_us > time_us}
    if len(traffic) >= STEPS + _SPARE_STEPS:
        steps, counts = np.array(sorted(traffic.items())).T
        past = count_before_outliers(steps * step_us, counts, settings.input)
        busy = steps[:past][counts[:past] * _QUIET >= usual_traffic(counts[:past])].tolist()
        if len(busy) >= STEPS + _SPARE_STEPS:
            margin_us = settings.join.window.us + settings.join.skew.us
            time_us = max(time_us, busy[-STEPS - _SPARE_STEPS] * step_us - margin_us)
    return Horizon(time_us=time_us, step_us=step_us, traffic=traffic)


def _dead_letters(events: pl.DataFrame, earliest_us: int) -> pl.DataFrame:
    """The record as it came is gone by now, so each is written out in clickloom's own layout."""
    is_click = pl.col("kind") == Kind.CLICK
    record = pl.struct(
        pl.col(pl.String),
        type=pl.when(is_click).then(pl.lit("click")).otherwise(pl.lit("impression")),
        timestamp=pl.from_epoch("time_us", "us").dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ"),
        position=pl.when(~is_click).then("position"),
    )
    detail = (
        f"the log takes no event from before {datetime_of(earliest_us):%F %R}"
        " UTC, since it can no longer tell whether it was counted. To keep such events in future, "
        "raise retention.log."
    )
    return events.select(
        place=pl.lit("the join"),
        cause=pl.lit(TOO_OLD),
        detail=pl.lit(detail),
        record=record.struct.json_encode().cast(pl.Binary),
        key=pl.lit(None, pl.Binary),
    )
