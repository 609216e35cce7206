"""Labelled rows from history, as many as fit in memory, with weights for those left out.

Whether a row is drawn depends on its id alone, given its stratum's rate. So a sample at a lower
rate is part of one at a higher rate, and the same log always gives the same sample.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from clickloom_featurestore.features.history import History, Replay, Replayed
from clickloom_featurestore.features.selection import Selection
from clickloom_featurestore.labels import ClickOutage, Labels
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array
from clickloom_workers.pipeline.click_outages import is_labelled
from clickloom_workers.runtime.progress import OnProgress

_STRATA = 4
# Each stratum's share of the sample, by `train.positions`. With "top", few lower rows are needed.
_SHARES = {"top": (1, 1, 5, 5), "all": (1, 1, 1, 1)}
_COPIES = (
    3  # of each row at peak memory: the sample, the candidate's part, and the fit's own arrays
)


@dataclass(frozen=True, slots=True)
class Sample:
    """In time order."""

    rows: FeatureRows
    ids: Array  # uint64, as in the log
    clicked: Array  # bool
    weights: Array  # float64: the impressions that a row stands for

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Array | slice) -> Sample:
        return Sample(self.rows.take(rows), self.ids[rows], self.clicked[rows], self.weights[rows])

    def since(self, time_us: int) -> Sample:
        return self.take(slice(int(np.searchsorted(self.rows.times_us, time_us)), None))

    @classmethod
    def of(cls, replayed: Replayed) -> Self:
        rows = replayed.impressions
        clicked = rows["click_us"].is_not_null().to_numpy()
        return cls(
            replayed.features.for_model(), rows["id"].to_numpy(), clicked, np.ones(len(rows))
        )

    @classmethod
    def joined(cls, settings: Settings, parts: Iterable[Sample]) -> Self:
        only = Selection.of(settings)
        nothing = (
            np.empty((len(only.names), 0), np.float32),
            np.empty((len(only.layout.fields), 0), np.uint64),
            *(np.empty(0, kind) for kind in (np.int64, np.int32, np.uint64, bool, np.float64)),
        )
        columns = zip(nothing, *(part.arrays() for part in parts), strict=True)
        return cls.of_arrays(settings, [np.concatenate(column, axis=-1) for column in columns])

    def arrays(self) -> tuple[Array, ...]:
        rows = self.rows
        features = rows.values, rows.hashes, rows.times_us, rows.positions
        return *features, self.ids, self.clicked, self.weights

    @classmethod
    def of_arrays(cls, settings: Settings, arrays: list[Array]) -> Self:
        only, (values, hashes, times_us, positions, *rest) = Selection.of(settings), arrays
        rows = FeatureRows(only.names, values, only.layout.fields, hashes, times_us, positions)
        return cls(rows, *rest)


def _strata(positions: Array, clicked: Array) -> Array:
    return 2 * (positions == 1) + clicked


def _strata_of(impressions: pl.DataFrame) -> Array:
    clicked = impressions["click_us"].is_not_null().to_numpy()
    return _strata(impressions["position"].to_numpy(), clicked)


@dataclass(frozen=True, slots=True)
class Plan:
    """Which rows to draw."""

    start_us: int
    stop_us: int
    unlabelled: tuple[ClickOutage, ...]
    rates: tuple[float, ...]  # by stratum: lower positions unclicked and clicked, then the top's

    def choose(self, impressions: pl.DataFrame) -> Array:
        times_us, ids = impressions["time_us"].to_numpy(), impressions["id"].to_numpy()
        return self._wanted(times_us, ids, _strata_of(impressions))

    def thin(self, sample: Sample) -> Sample:
        """This plan's rows and weights, out of a sample that holds them all."""
        strata = _strata(sample.rows.positions, sample.clicked)
        wanted = self._wanted(sample.rows.times_us, sample.ids, strata)
        weighted = Sample(sample.rows, sample.ids, sample.clicked, 1 / np.take(self.rates, strata))
        return weighted if wanted.all() else weighted.take(np.flatnonzero(wanted))

    def _wanted(self, times_us: Array, ids: Array, strata: Array) -> Array:
        uniform = (ids * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(11)) / 2**53
        within = (times_us >= self.start_us) & (times_us < self.stop_us)
        drawn = uniform < np.take(self.rates, strata)
        return within & drawn & is_labelled(self.unlabelled, times_us)


def most_rows(settings: Settings) -> int:
    row_bytes = sum(
        array.itemsize * int(np.prod(array.shape[:-1]))
        for array in Sample.joined(settings, ()).arrays()
    )
    return settings.train.memory.bytes // (_COPIES * row_bytes)


def plan_sample(history: History, labels: Labels, window_us: int) -> Plan:
    """The labelled rows of the newest `window_us`, or with 0 of all time, within `train.memory`."""
    return plan_since(history, labels, labels.closed_us - window_us if window_us else 0)


def plan_since(history: History, labels: Labels, start_us: int) -> Plan:
    counts = np.zeros(_STRATA)
    for span in history.spans((), start_us, labels.closed_us, columns=["position"]):
        rows = span.impressions
        labelled = is_labelled(labels.unlabelled, rows["time_us"].to_numpy())
        counts += np.bincount(_strata_of(rows)[labelled], minlength=_STRATA)
    # What a small stratum leaves of its share goes to the others. So clicks are sampled last.
    settings = history.project.settings
    room, rates = float(most_rows(settings)), np.ones(_STRATA)
    shares = np.array(_SHARES[settings.train.positions])
    order = np.argsort(counts / shares)
    for done, stratum in enumerate(order):
        own = room * shares[stratum] / shares[order[done:]].sum()
        rates[stratum] = min(own / max(counts[stratum], 1), 1)
        room -= rates[stratum] * counts[stratum]
    return Plan(start_us, labels.closed_us, labels.unlabelled, tuple(rates.tolist()))


def replay_rows(
    history: History, replay: Replay, plan: Plan, on_progress: OnProgress
) -> Iterator[Sample]:
    """The plan's rows after the replay's time, a span at a time. Progress is in event time."""
    segments = history.log.manifest.table(IMPRESSIONS).segments
    first_us = max(replay.now_us, min((segment.min_us for segment in segments), default=0))
    for part in history.logged_until(replay, plan.stop_us, plan.choose):
        on_progress(replay.now_us - first_us, plan.stop_us - first_us)
        yield plan.thin(Sample.of(part))
