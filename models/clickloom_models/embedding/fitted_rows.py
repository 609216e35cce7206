"""Which rows an embedding was fitted to, at eight bytes for each distinct query and ad text."""

from typing import NamedTuple

import numpy as np

from clickloom_models.jit import Array


class RowIds(NamedTuple):
    texts: Array  # one hash of the query, the title and the description
    times_us: Array  # float64; NaN where unknown


class FittedRows:
    def __init__(self) -> None:
        self._runs: list[Array] = []  # sorted hashes; each run is under half the one before
        self._newest_us = -np.inf  # NaN once a fitted row had no time

    def add(self, rows: RowIds) -> None:
        self._newest_us = float(np.max(rows.times_us, initial=self._newest_us))
        run = np.unique(rows.texts[~self._has_texts(rows.texts)])
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.union1d(self._runs.pop(), run)
        if len(run):
            self._runs.append(run)

    def holds(self, rows: RowIds) -> Array:
        """With no times, a later row that repeats a fitted one's texts cannot be told from it."""
        return self._has_texts(rows.texts) & ~(rows.times_us > self._newest_us)

    def count_reused(self, rows: RowIds) -> int:
        """How many of the rows were fitted. 0 if they may be later traffic with the same texts."""
        held = self.holds(rows)
        has_times = not np.isnan(self._newest_us + rows.times_us.sum())
        has_all = len(np.unique(rows.texts[held])) == sum(map(len, self._runs))
        return int(held.sum()) if has_times or has_all or held.all() else 0

    def _has_texts(self, texts: Array) -> Array:
        found = np.zeros(len(texts), bool)
        for run in self._runs:
            found |= run.take(np.searchsorted(run, texts), mode="clip") == texts
        return found
