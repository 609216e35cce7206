"""Features as of past moments, by replaying the log in time order through the live counters' code.

The replay has a private table and a scratch RocksDB, so one pass serves a log of any size.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.ahead import ahead
from clickloom_featurestore.cells.store import CellStore
from clickloom_featurestore.counter_layout import CounterLayout
from clickloom_featurestore.counters import CLICK, IMPRESSION, READ, Counters, Steps
from clickloom_featurestore.features import TEXT_FEATURES, Features
from clickloom_featurestore.keys import hash_fields
from clickloom_featurestore.log.manifest import Table
from clickloom_featurestore.log.reader import Log, open_log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.jit import Array
from clickloom_models.strings import Strings
from clickloom_models.text.lexical import lexical_features
from clickloom_models.text.tokens import AdTexts, TextColumn

_SLICE_ROWS = 1 << 16


class Span(NamedTuple):
    """The impressions of one stretch of time, in order, with `click_us`."""

    stop_us: int
    impressions: pl.DataFrame
    hashes: Array


class Replayed(NamedTuple):
    impressions: pl.DataFrame  # as logged, with `click_us`
    features: Features


class Replay:
    """Counters that move forward in time, a span at once."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._unseen: list[tuple[Steps, Array]] = []  # clicks, and when they become visible

    def advance(self, span: Span, times_us: Array, hashes: Array) -> Array:
        """Count the span, and return float64 [feature, row] as of these rising moments in it."""
        rows = span.impressions
        slots = self._counters.layout.slots(rows["position"].to_numpy())
        shown = Steps.of(IMPRESSION, rows["time_us"].to_numpy(), slots, span.hashes)
        clicked = np.flatnonzero(rows["click_us"].is_not_null().to_numpy())
        click_us = np.maximum(rows["click_us"].drop_nulls().to_numpy(), shown.times_us[clicked])
        reads = Steps.of(READ, times_us, np.zeros(len(times_us), np.uint8), hashes)
        parts = [(reads, times_us), (shown, shown.times_us), *self._unseen]
        parts.append((shown.take(clicked, CLICK), click_us))
        steps = Steps.joined([part for part, _ in parts])
        visible_us = np.concatenate([moments for _, moments in parts])
        order = np.argsort(visible_us, kind="stable")  # so a read precedes events of its moment
        now, later = np.split(order, [np.count_nonzero(visible_us < span.stop_us)])
        self._unseen = [(steps.take(later), visible_us[later])]
        return self._counters.run(steps.take(now))


class History:
    def __init__(self, project: Project, log: Log) -> None:
        self.project, self.log = project, log

    def slices(self, rows: int, start_us: int, stop_us: int) -> list[tuple[int, int]]:
        """Spans that cover these times, each with about this many impressions."""
        table = self.log.manifest.table(IMPRESSIONS)
        near = tuple(s for s in table.segments if s.max_us >= start_us and s.min_us < stop_us)
        manifest = replace(self.log.manifest, tables={IMPRESSIONS: Table(table.stop, near)})
        return [
            (max(first_us, start_us), min(last_us, stop_us))
            for first_us, last_us in Log(self.log.folder, manifest).time_slices(rows)
            if last_us > start_us and first_us < stop_us
        ]

    def spans(self, fields: tuple[str, ...]) -> Iterator[Span]:
        for start_us, stop_us in self.log.time_slices(_SLICE_ROWS):
            within = self.log.between(IMPRESSIONS, start_us, stop_us)
            rows = self.log.with_labels(within.sort("time_us", maintain_order=True).collect())
            yield Span(stop_us, rows, hash_fields(rows, fields))

    @contextmanager
    def replay(self, layout: CounterLayout) -> Iterator[Replay]:
        most_cells = self.log.manifest.tallies.impressions * len(layout.families)
        memory = self.project.settings.counters.memory.bytes
        with (
            self.project.scratch() as folder,
            CellStore(folder, memory, most_cells=most_cells, scratch=True) as cells,
        ):
            yield Replay(Counters(layout, cells))

    def logged(self, choose: Callable[[pl.DataFrame], Array] | None = None) -> Iterator[Replayed]:
        """The logged impressions in time order, each with its features as of its own time.

        `choose` is given each span's impressions, and returns a mask of those that are wanted.
        """
        layout = CounterLayout.of(self.project.settings)
        with self.replay(layout) as replay:
            for span in ahead(self.spans(layout.fields)):
                rows, hashes = span.impressions, span.hashes
                if choose is not None:
                    wanted = choose(rows)
                    rows, hashes = rows.filter(wanted), np.compress(wanted, hashes, axis=1)
                times_us = rows["time_us"].to_numpy(writable=True)
                values = np.concatenate(
                    (replay.advance(span, times_us, hashes), _text_features(rows))
                )
                if len(rows):
                    names, positions = (
                        layout.names + TEXT_FEATURES,
                        rows["position"].to_numpy(writable=True),
                    )
                    yield Replayed(
                        rows, Features(names, values, layout.fields, hashes, times_us, positions)
                    )


def _text_features(rows: pl.DataFrame) -> Array:
    urls = TextColumn.of(Strings.of_column(rows["url"]))
    logged = rows.select(SIMILARITY_FEATURES).to_numpy().T
    return np.concatenate((logged, lexical_features(AdTexts.of_frame(rows), urls)))


@contextmanager
def open_history(project: Project) -> Iterator[History]:
    """History up to the latest commit. A writer may carry on beside it."""
    project.manifest()
    with open_log(project.log) as log:
        yield History(project, log)
