"""The store stage: committed impressions and clicks go into the live counters."""

from bisect import bisect_left, bisect_right
from collections import deque
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import polars as pl

from clickloom_featurestore.cells.sharing import shared_folder
from clickloom_featurestore.cells.store import CellStore
from clickloom_featurestore.counter_layout import CounterLayout
from clickloom_featurestore.counters import CLICK, IMPRESSION, Counters, Steps
from clickloom_featurestore.keys import hash_fields
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import CLICKS, IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_models.jit import Array

_RECOVERY_ROWS = 1 << 16


class _Recent(NamedTuple):
    """One batch of impressions, kept for the clicks to come."""

    min_us: int
    max_us: int
    sorted_ids: Array
    order: Array
    steps: Steps

    @property
    def size(self) -> int:
        return self.steps.hashes.nbytes + 32 * len(self.steps) + 1024


class Store:
    def __init__(self, project: Project, resources: ExitStack, most_events: int | None) -> None:
        settings, self._log = project.settings, project.log
        self._layout = CounterLayout.of(settings)
        most_cells = None if most_events is None else most_events * len(self._layout.families)
        self.cells = resources.enter_context(
            CellStore(
                project.counters,
                settings.counters.memory.bytes,
                shared=shared_folder(settings.counters.shared_folder),
                most_cells=most_cells,
                log_end=project.manifest().ends(IMPRESSIONS, CLICKS),
            )
        )
        self._counters = Counters(self._layout, self.cells)
        self._recent: deque[_Recent] = deque()
        self._spare_bytes = settings.join.table_bytes
        self._keep_us = 2 * settings.join.window.us + settings.join.lateness.us
        with open_log(self._log) as log:
            position = self.cells.position
            for rows in log.batches(IMPRESSIONS, position.get(IMPRESSIONS, 0), _RECOVERY_ROWS):
                self._add_impressions(rows, hash_fields(rows, self._layout.fields))
            for rows in log.batches(CLICKS, position.get(CLICKS, 0), _RECOVERY_ROWS):
                self._add_clicks(rows)
        self.cells.publish()

    def add(self, impressions: pl.DataFrame, hashes: Array, clicks: pl.DataFrame) -> None:
        """Take the rows of one commit."""
        if len(impressions):
            self._add_impressions(impressions, hashes)
        if len(clicks):
            self._add_clicks(clicks)

    def _steps(self, impressions: pl.DataFrame, hashes: Array) -> Steps:
        slots = self._layout.slots(impressions["position"].to_numpy())
        return Steps.of(IMPRESSION, impressions["time_us"].to_numpy(), slots, hashes)

    def _add_impressions(self, impressions: pl.DataFrame, hashes: Array) -> None:
        steps = self._steps(impressions, hashes)
        recent = _remembered(impressions["id"].to_numpy(), steps)
        self._counters.advance_clock(recent.max_us)
        self._counters.run(steps, IMPRESSIONS, impressions["seq"].to_numpy())
        while self._recent and (
            self._spare_bytes < recent.size
            or self._recent[0].max_us < recent.min_us - self._keep_us
        ):
            self._spare_bytes += self._recent.popleft().size
        self._recent.append(recent)
        self._spare_bytes -= recent.size

    def _add_clicks(self, clicks: pl.DataFrame) -> None:
        self._counters.advance_clock(int(clicks["click_us"].to_numpy().max()))
        steps = self._clicked(clicks["id"].to_numpy(), clicks["time_us"].to_numpy())
        self._counters.run(steps, CLICKS, clicks["seq"].to_numpy())

    def _clicked(self, ids: Array, times_us: Array) -> Steps:
        """The clicks as steps, in their order. Impressions not in memory are read from the log."""
        wanted = np.arange(len(ids))
        places, parts = [], []

        def collect(batch: _Recent) -> None:
            nonlocal wanted
            at = np.searchsorted(batch.sorted_ids[:-1], ids[wanted])
            here = batch.sorted_ids[at] == ids[wanted]
            places.append(wanted[here])
            parts.append(batch.steps.take(batch.order[at[here]], CLICK))
            wanted = wanted[~here]

        moments = np.sort(times_us).tolist()
        for batch in reversed(self._recent):
            if not len(wanted):
                break
            if bisect_left(moments, batch.min_us) < bisect_right(moments, batch.max_us):
                collect(batch)
        if len(wanted):
            with open_log(self._log) as log:
                rows = log.impressions(ids[wanted], times_us[wanted])
            steps = self._steps(rows, hash_fields(rows, self._layout.fields))
            collect(_remembered(rows["id"].to_numpy(), steps))
        return Steps.joined(parts).take(np.argsort(np.concatenate(places)))


def _remembered(ids: Array, steps: Steps) -> _Recent:
    order = np.argsort(ids)
    return _Recent(int(steps.times_us.min()), int(steps.times_us.max()), ids[order], order, steps)
