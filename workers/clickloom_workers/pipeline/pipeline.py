"""The writer: one process, with its stages on threads.

Each batch takes these steps. docs/architecture.md has the recovery from a crash after each.

1. Join: the join state and the catalogue change, in memory.
2. Score: similarities come from a matrix trained on earlier commits. A replay waits for it.
3. Commit: the new rows, the labels and the source's position become one manifest.
4. Count, label and embed, beside the next batch's join: counters and matrix follow the log.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import polars as pl

from clickloom_featurestore.log.manifest import FORMAT_VERSION, EventCounts, Manifest
from clickloom_featurestore.log.reader import END_OF_TIME_US, open_log
from clickloom_featurestore.log.tables import CLICKS, DEAD_LETTERS, FORGOTTEN, IMPRESSIONS
from clickloom_featurestore.log.writer import LogWriter
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.store import EntryStore
from clickloom_models.errors import ClickloomError
from clickloom_models.text.tokens import AdTexts
from clickloom_workers.events.batch import Batch, batch_limit, event_schema
from clickloom_workers.pipeline.click_outages import LabelWatch
from clickloom_workers.pipeline.count import Count
from clickloom_workers.pipeline.dead_letter_users import are_theirs
from clickloom_workers.pipeline.embed import Embed
from clickloom_workers.pipeline.join import Join
from clickloom_workers.pipeline.retention import Retention

_MOST_FLUSH_PROCESSES = 4  # for one store, at the end of a run
_SWITCH_SECONDS = 0.0005  # a thread back from a kernel waits this long for a busy interpreter
_TRAINING_INTERVAL_SECONDS = 1.0  # each embedding update has a fixed cost, so live ones are spaced
_MakeEmbed = Callable[[Project, ExitStack], Embed]


class _SerialExecutor:
    """A thread with at most one task. A task's failure is raised when the next is given."""

    def __init__(self, name: str, resources: ExitStack) -> None:
        self._thread = resources.enter_context(ThreadPoolExecutor(1, name))
        self._task: Future[None] | None = None

    def start(self, function: Callable[..., None], *arguments: object) -> None:
        self.wait()
        self._task = self._thread.submit(function, *arguments)

    @property
    def is_busy(self) -> bool:
        return self._task is not None and not self._task.done()

    def wait(self) -> None:
        if self._task is not None:
            self._task.result()


class Pipeline:
    def __init__(
        self, project: Project, resources: ExitStack, most_events: int | None, embed: _MakeEmbed
    ) -> None:
        if project.manifest().format < FORMAT_VERSION:
            raise ClickloomError(f"{project.state} has an older format. Run `clickloom migrate`.")
        self._limit = batch_limit(project.settings)
        self._writer = resources.enter_context(
            LogWriter(project.log, project.settings.fingerprint())
        )
        self._settings = project.settings
        self._forgotten = self._writer.log.scan(FORGOTTEN).collect()["user"].to_numpy()
        self._join = Join(project, self._writer, resources, most_events)
        self._count = Count(project, resources, most_events)
        self._watch = LabelWatch(project.settings, self.manifest.labels)
        self._embed = embed(project, resources)
        self._embed.rewind(self.manifest.newest_us)
        self._counting, self._learning = (
            _SerialExecutor("count", resources),
            _SerialExecutor("embed", resources),
        )
        self._train_at_s = 0.0
        self._pending_watermark_us = 0  # not yet passed to `LabelWatch`; 0 for none
        self._retention = Retention(project, self._writer, lambda: self.stores, self.drain)
        resources.callback(self._retention.close)
        self._nothing = Batch(pl.DataFrame(schema=event_schema(project.settings.attributes)))

    @property
    def manifest(self) -> Manifest:
        return self._writer.manifest

    @property
    def stores(self) -> dict[str, EntryStore]:
        join_state, catalogue = self._join.stores
        return {"ledger": join_state, "catalogue": catalogue, "counters": self._count.entries}

    def publish(self) -> None:
        """Let readers see each commit from now on."""
        for store in self.stores.values():
            store.publish()

    def process(self, batch: Batch, on_joined: Callable[[], object] = lambda: None) -> None:
        """Commit a batch. An empty one only lets time pass."""
        events, limit = batch.events, self._limit
        for store in self.stores.values():
            store.has_slack = batch.is_live
        # Sources keep to the limit where they can. Else their position goes with the last part,
        # and after a crash before it, the earlier parts are dropped as duplicates.
        while len(events) > limit:
            self._commit(Batch(events.head(limit)), events.head(limit), on_joined)
            events = events.slice(limit)
        if batch.progress or not batch.is_empty or self._has_news():
            self._commit(batch, events, on_joined)
        else:
            self._counting.start(self._count.entries.flush_if_due)
            self._join.settle()
        self.close_windows(batch.watermark_us, is_live=batch.is_live)

    def close_windows(self, watermark_us: int, *, is_live: bool = False) -> None:
        self._pending_watermark_us = watermark_us
        self._retention.tend()
        if not (is_live and (self._learning.is_busy or time.monotonic() < self._train_at_s)):
            self._learn()
        if watermark_us == END_OF_TIME_US:
            self._retention.tend(wait=True)

    def drain(self) -> None:
        """Wait until counters and matrix have caught up."""
        self._learn()
        self._counting.wait()
        self._learning.wait()

    def settle(self) -> None:
        """Drain, and commit what has changed with no events."""
        self.drain()
        if self._has_news():
            self._commit(self._nothing, self._nothing.events, lambda: None)
            self.drain()

    def _has_news(self) -> bool:
        """With no events, windows may close, and the wall clock may reach events stamped ahead."""
        self._join.clock.advance(self.manifest)
        is_later = self._join.clock.time_us != self.manifest.newest_us
        return is_later or self._join.is_behind_clock or self._watch.labels != self.manifest.labels

    def _learn(self) -> None:
        if self._watch.is_due(self._pending_watermark_us):
            self._learning.start(self._label_and_embed, self._pending_watermark_us)
            self._train_at_s = time.monotonic() + _TRAINING_INTERVAL_SECONDS
        self._pending_watermark_us = 0

    def _label_and_embed(self, watermark_us: int) -> None:
        with open_log(self._writer.folder) as log:
            self._embed.learn(log, self._watch.update(log, watermark_us))

    def _dead_letter_rows(self, rejects: pl.DataFrame) -> pl.DataFrame:
        """Timestamp the rejects, and drop forgotten users' ones: a source may be read again."""
        if len(rejects) and len(self._forgotten):
            rejects = rejects.filter(~are_theirs(rejects, self._forgotten, self._settings))
        rejected_at = pl.Series("time_us", np.full(len(rejects), time.time_ns() // 1000))
        return pl.DataFrame([rejected_at, *rejects])

    def _commit(self, batch: Batch, events: pl.DataFrame, on_joined: Callable[[], object]) -> None:
        admitted = self._retention.admit(events)
        if len(admitted.rejects):
            batch = replace(
                batch, rejects=pl.concat([batch.rejects, admitted.rejects], rechunk=True)
            )
        facts = self._join.join(admitted.events, admitted.horizons_us)
        texts = AdTexts.of_frame(facts.impressions)
        if not batch.is_live:
            self._learning.wait()
        tables = {
            IMPRESSIONS: self._embed.scored(facts.impressions, texts),
            CLICKS: facts.clicks,
            DEAD_LETTERS: self._dead_letter_rows(batch.rejects),
            **facts.rest,
        }
        aside = EventCounts(ads=-batch.previews, rejected=len(batch.rejects), ignored=batch.ignored)
        before_us, time_us = self.manifest.newest_us, self._join.clock.time_us
        on_joined()
        self._writer.amend(labels=self._watch.labels, hours=self._join.clock.stored())
        rows = self._writer.commit(tables, facts.event_counts.plus(aside), time_us, batch.progress)
        self._join.settle()
        if time_us >= before_us:
            added = rows[IMPRESSIONS], facts.hashes, rows[CLICKS], time_us
            self._counting.start(self._count.add, *added)
        else:  # what has been counted and learned has turned out to hold outliers
            self._counting.wait()
            self._learning.wait()
            self._count.recover()
            self._count.entries.publish()
            self._embed.rewind(time_us)


@contextmanager
def open_pipeline(
    project: Project, most_events: int | None = None, embed: _MakeEmbed = Embed
) -> Iterator[Pipeline]:
    """Recover the state, and flush it on leaving. The caller holds the project's writer lock.

    `most_events`, if known, keeps a small run from setting up tables of the full size.
    """
    with ExitStack() as resources:
        resources.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        pipeline = Pipeline(project, resources, most_events, embed)
        pipeline.publish()
        pipeline.settle()
        yield pipeline
        pipeline.settle()
        for store in pipeline.stores.values():  # side by side; closing each store waits for it
            store.has_slack = False
            store.flush_in_background(min(os.process_cpu_count() or 1, _MOST_FLUSH_PROCESSES))
