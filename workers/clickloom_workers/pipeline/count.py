"""The count stage: committed impressions and clicks go into the live counters."""

from bisect import bisect_left, bisect_right
from collections import deque
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import polars as pl

from clickloom_featurestore.counters.counting import CLICK, IMPRESSION, Counters, Steps
from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.log.manifest import require_replayable
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import CLICKS, IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.keys import hash_fields
from clickloom_featurestore.storage.signals import shared_folder
from clickloom_featurestore.storage.store import EntryStore
from clickloom_featurestore.storage.swap import swap_in
from clickloom_models.jit import Array
from clickloom_workers.pipeline.outliers import Outliers
from clickloom_workers.pipeline.recount import recount

_RECOVERY_ROWS = 1 << 16
# In the store's position: the moment up to which outliers are all counted, and how many more are.
_COUNTED_US, _RELEASED = "counted_us", "released"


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


class Count:
    """The counters hold the log's rows up to the stream's time, as history does at that moment."""

    def __init__(self, project: Project, resources: ExitStack, most_events: int | None) -> None:
        settings, self._project, self._log = project.settings, project, project.log
        self._layout = CounterLayout.of(settings)
        families = len(self._layout.families)
        self._most_entries = None if most_events is None else most_events * families
        self._recent: deque[_Recent] = deque()
        self._spare_bytes = settings.join.table_bytes
        self._keep_us = 2 * settings.join.window.us + settings.join.lateness.us
        self._open()
        resources.push(lambda *failure: self.entries.__exit__(*failure))
        self.recover()

    def recover(self) -> None:
        """Catch up with the log, or count it again if the stream's time has gone back."""
        with open_log(self._log) as log:
            manifest, position = log.manifest, self.entries.position
            require_replayable(self.entries.disk.path, position, manifest, IMPRESSIONS, CLICKS)
            if self._counters.clock_us <= manifest.newest_us:
                self._advance(manifest.newest_us)
                for rows in log.batches(IMPRESSIONS, position.get(IMPRESSIONS, 0), _RECOVERY_ROWS):
                    self._add_impressions(rows, hash_fields(rows, self._layout.fields))
                for rows in log.batches(CLICKS, position.get(CLICKS, 0), _RECOVERY_ROWS):
                    self._add_clicks(rows)
                return
        with self._project.scratch() as scratch:
            recount(self._project, scratch / "parts" / self._project.counters.name)
            self.entries.close()
            swap_in(self._project.state, scratch / "parts")
        self._open()
        self._time_us = manifest.newest_us

    def add(
        self, impressions: pl.DataFrame, hashes: Array, clicks: pl.DataFrame, time_us: int
    ) -> None:
        """Take the rows of one commit, and the stream's time after it."""
        self._advance(time_us)
        if len(impressions):
            self._add_impressions(impressions, hashes)
        if len(clicks):
            self._add_clicks(clicks)

    def _open(self) -> None:
        settings = self._project.settings.counters
        self.entries = EntryStore(
            self._project.counters,
            settings.memory.bytes,
            shared=shared_folder(settings.shared_folder),
            most_entries=self._most_entries,
            log_end=self._project.manifest().ends(IMPRESSIONS, CLICKS),
        )
        self._counters = Counters(self._layout, self.entries)
        self._outliers = Outliers(self._project, self._steps_of)

    def _advance(self, time_us: int) -> None:
        """Move the clock, and count the outliers that it passes."""
        store, self._time_us = self.entries, time_us
        after_us = store.position.get(_COUNTED_US, self._counters.clock_us)
        if after_us < time_us:
            done = store.position.get(_RELEASED, 0)
            store.advance({_COUNTED_US: after_us})
            self._counters.advance_clock(time_us)
            for steps, until_us in self._outliers.due(after_us, time_us, store.position):
                numbers, done = np.arange(done, len(steps)), max(done - len(steps), 0)
                self._counters.run(steps.take(numbers), _RELEASED, numbers)
                store.advance({_COUNTED_US: until_us, _RELEASED: done})
            store.advance({_COUNTED_US: time_us})

    def _count(self, table: str, steps: Steps, visible_us: Array, seq: Array) -> None:
        stop = int(seq[-1]) + 1
        if len(later := np.flatnonzero(visible_us > self._time_us)):
            self._outliers.add(steps.take(later), visible_us[later])
            now = np.flatnonzero(visible_us <= self._time_us)
            steps, seq = steps.take(now), seq[now]
        self._counters.run(steps, table, seq)
        self.entries.advance({table: stop})

    def _steps(self, impressions: pl.DataFrame, hashes: Array) -> Steps:
        slots = self._layout.slots(impressions["position"].to_numpy())
        return Steps.of(IMPRESSION, impressions["time_us"].to_numpy(), slots, hashes)

    def _steps_of(self, table: str, rows: pl.DataFrame) -> Steps:
        if table == CLICKS:
            return self._clicked(rows["id"].to_numpy(), rows["time_us"].to_numpy())
        return self._steps(rows, hash_fields(rows, self._layout.fields))

    def _add_impressions(self, impressions: pl.DataFrame, hashes: Array) -> None:
        steps = self._steps(impressions, hashes)
        recent = _remembered(impressions["id"].to_numpy(), steps)
        self._count(IMPRESSIONS, steps, steps.times_us, impressions["seq"].to_numpy())
        while self._recent and (
            self._spare_bytes < recent.size
            or self._recent[0].max_us < min(recent.min_us, self._time_us) - self._keep_us
        ):
            self._spare_bytes += self._recent.popleft().size
        self._recent.append(recent)
        self._spare_bytes -= recent.size

    def _add_clicks(self, clicks: pl.DataFrame) -> None:
        steps = self._steps_of(CLICKS, clicks)
        visible_us = np.maximum(steps.times_us, clicks["click_us"].to_numpy())
        self._count(CLICKS, steps, visible_us, clicks["seq"].to_numpy())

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
            collect(_remembered(rows["id"].to_numpy(), self._steps_of(IMPRESSIONS, rows)))
        return Steps.joined(parts).take(np.argsort(np.concatenate(places)))


def _remembered(ids: Array, steps: Steps) -> _Recent:
    order = np.argsort(ids)
    return _Recent(int(steps.times_us.min()), int(steps.times_us.max()), ids[order], order, steps)
