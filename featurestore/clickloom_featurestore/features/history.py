"""Features as of past moments, by replaying the log in time order through the live counters' code.

The replay has a private table and a scratch RocksDB, so one pass serves a log of any size.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.concurrency.prefetch import prefetched
from clickloom_featurestore.counters.counting import CLICK, IMPRESSION, READ, Counters, Steps
from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.features.assembler import Features, Inputs, assemble
from clickloom_featurestore.features.selection import Selection
from clickloom_featurestore.features.views import MODEL_VIEWS
from clickloom_featurestore.log.changed_queries import require_current_keys
from clickloom_featurestore.log.manifest import Table
from clickloom_featurestore.log.reader import END_OF_TIME_US, Log, open_log
from clickloom_featurestore.log.tables import CLICKS, IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.live_model import VersionedModel
from clickloom_featurestore.storage.disk import clone_entries
from clickloom_featurestore.storage.keys import hash_fields
from clickloom_featurestore.storage.rocks import DATABASE
from clickloom_featurestore.storage.store import EntryStore
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_models.text.tokens import AdTexts, TextColumn
from clickloom_models.units import datetime_of

Choice = Callable[[pl.DataFrame], Array]
_SLICE_ROWS = 1 << 16


class Span(NamedTuple):
    """The impressions of one interval, in time order, with `click_us` and their hashed fields."""

    stop_us: int
    impressions: pl.DataFrame
    hashes: Array


class Replayed(NamedTuple):
    impressions: pl.DataFrame  # as logged, with `click_us`
    features: Features


def tokenized(rows: pl.DataFrame, only: Selection) -> tuple[AdTexts, TextColumn]:
    """The texts and URLs. Those that the selection does not read are missing."""
    rows = rows.select("time_us", pl.selectors.by_name(only.texts, require_all=False))
    urls = TextColumn.of_column(rows["url"]) if "url" in rows else TextColumn.missing(len(rows))
    return AdTexts.of_frame(rows), urls


class Replay:
    """Counters that move forward in time, one span at a time."""

    def __init__(
        self, history: History, counters: Counters, now_us: int, unseen: list[tuple[Steps, Array]]
    ) -> None:
        self.layout, self.now_us = counters.layout, now_us  # all before this has been counted
        self._history, self._counters = history, counters
        self._unseen = unseen  # clicks, and when they become visible

    def advance(self, span: Span, times_us: Array, hashes: Array) -> Array:
        """Count the span. Returns float64 [feature, row] as of `times_us`, which are sorted."""
        self._history.require(int(times_us.min(initial=END_OF_TIME_US)))
        rows = span.impressions
        slots = self.layout.slots(rows["position"].to_numpy())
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
        self.now_us = span.stop_us
        return self._counters.run(steps.take(now))

    def count(self, span: Span) -> None:
        self.advance(span, np.zeros(0, np.int64), span.hashes[:, :0])


class History:
    def __init__(self, project: Project, log: Log) -> None:
        self.project, self.log, self.start_us = project, log, log.manifest.start_us

    def require(self, time_us: int) -> None:
        """Refuse a moment whose rows retention has dropped."""
        if time_us < self.start_us:
            start = datetime_of(self.start_us).isoformat()
            raise ClickloomError(
                f"History starts at {start}: retention.log has dropped the rows before that. "
                "Ask for later moments, or restore an older backup into another project."
            )

    def _intervals(self, start_us: int, stop_us: int) -> list[tuple[int, int]]:
        """Intervals that cover these times, each with about `_SLICE_ROWS` impressions."""
        if start_us == -END_OF_TIME_US:
            self.require(stop_us - 1)
        table, start_us = self.log.manifest.table(IMPRESSIONS), max(start_us, self.start_us)
        near = tuple(s for s in table.segments if s.max_us >= start_us and s.min_us < stop_us)
        manifest = replace(self.log.manifest, tables={IMPRESSIONS: Table(table.stop, near)})
        return [
            (max(first_us, start_us), min(last_us, stop_us))
            for first_us, last_us in Log(self.log.folder, manifest).time_slices(_SLICE_ROWS)
            if max(first_us, start_us) < min(last_us, stop_us)
        ]

    def spans(
        self,
        fields: tuple[str, ...],
        start_us: int = -END_OF_TIME_US,
        stop_us: int = END_OF_TIME_US,
        *,
        columns: Collection[str] | None = None,
    ) -> Iterator[Span]:
        """The logged impressions in time order, with these `fields` hashed.

        If `columns` are given, only they, `time_us` and `id` are read.
        """
        wanted = pl.selectors.all()
        if columns is not None:  # an empty log has no attribute columns
            wanted = pl.selectors.by_name({"time_us", "id", *columns}, require_all=False)
        for first_us, end_us in self._intervals(start_us, stop_us):
            rows = self.log.between(IMPRESSIONS, first_us, end_us).select(wanted).collect()
            if not rows["time_us"].is_sorted():
                rows = rows.sort("time_us", maintain_order=True)
            rows = self.log.with_labels(rows)
            yield Span(end_us, rows, hash_fields(rows, fields))

    @contextmanager
    def replay(self, layout: CounterLayout) -> Iterator[Replay]:
        with self.project.scratch() as folder, self.resume(layout, folder, keep=False) as replay:
            yield replay

    @contextmanager
    def resume(self, layout: CounterLayout, folder: Path, *, keep: bool) -> Iterator[Replay]:
        """Continue the replay that is stored in `folder`, or start one if the folder is empty.

        With `keep`, it is stored again at the end. The caller must know that the log before the
        stored moment has not changed.
        """
        most_entries = self.log.manifest.event_counts.impressions * len(layout.families)
        memory = self.project.settings.counters.memory.bytes
        is_new, checkpoint = not (folder / DATABASE).exists(), self.log.manifest.checkpoint
        if is_new and checkpoint:
            require_current_keys(self.log)
            checkpoint.check(self.log.folder)
            clone_entries(self.log.folder / checkpoint.folder, folder)
        with EntryStore(folder, memory, most_entries=most_entries, scratch=not keep) as entries:
            self.require(counted_us := entries.position.get("time_us", -END_OF_TIME_US))
            unseen = self._unseen_clicks(layout, counted_us)
            replay = Replay(
                self, Counters(layout, entries), -END_OF_TIME_US if is_new else counted_us, unseen
            )
            yield replay
            entries.advance({"time_us": max(replay.now_us, counted_us)})

    def logged(
        self, choose: Choice | None = None, model: VersionedModel | None = None
    ) -> Iterator[Replayed]:
        """The logged impressions in time order, each with its features as of its own time.

        `choose` is given each span's impressions, and returns a mask of those that are wanted.
        A `model` adds what it derives and predicts, even for rows that it was trained on.
        """
        with self.replay(CounterLayout.of(self.project.settings)) as replay:
            yield from self.logged_until(replay, END_OF_TIME_US, choose, model)

    def logged_until(
        self,
        replay: Replay,
        stop_us: int,
        choose: Choice | None = None,
        model: VersionedModel | None = None,
    ) -> Iterator[Replayed]:
        """Like `logged`, from the replay's current time. The replay must count every family."""
        settings = self.project.settings
        only = Selection.of(settings, MODEL_VIEWS, model.model) if model else Selection.of(settings)
        fields = only.layout.fields
        for span in prefetched(self.spans(fields, replay.now_us, stop_us)):
            rows, hashes = span.impressions, span.hashes
            if choose is not None:
                wanted = choose(rows)
                rows, hashes = rows.filter(wanted), np.compress(wanted, hashes, axis=1)
            times_us = rows["time_us"].to_numpy(writable=True)
            values = np.empty((len(only.names), len(rows)))
            values[: len(only.layout.names)] = replay.advance(span, times_us, hashes)
            if len(rows):
                positions = rows["position"].to_numpy(writable=True)
                features = Features(only.names, values, fields, hashes, times_us, positions)
                similarities = rows.select(SIMILARITY_FEATURES).to_numpy().T
                inputs = Inputs(*tokenized(rows, only), similarities, model, model)
                yield Replayed(rows, assemble(only, features, inputs))

    def _unseen_clicks(self, layout: CounterLayout, now_us: int) -> list[tuple[Steps, Array]]:
        """The clicks from `now_us` on whose impressions are earlier, and so already counted."""
        earlier = self.log.between(CLICKS, -END_OF_TIME_US, now_us)
        clicks = earlier.filter(pl.col("click_us") >= now_us).collect()
        if clicks.is_empty():
            return []
        shown = self.log.impressions(clicks["id"].to_numpy(), clicks["time_us"].to_numpy())
        rows = self.log.with_labels(shown.sort("time_us", "seq"))
        slots, hashes = layout.slots(rows["position"].to_numpy()), hash_fields(rows, layout.fields)
        steps = Steps.of(CLICK, rows["time_us"].to_numpy(), slots, hashes)
        return [(steps, rows["click_us"].to_numpy())]


@contextmanager
def open_history(project: Project) -> Iterator[History]:
    """History up to the latest commit. A writer may run at the same time."""
    project.manifest()
    with open_log(project.log) as log:
        yield History(project, log)
