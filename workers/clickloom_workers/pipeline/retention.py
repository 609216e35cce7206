"""Applying retention, inside the writer.

1. The horizon moves, in the commit of a batch. From then on nothing can be added before it.
2. Beside the pipeline, a new checkpoint is counted up to it, and the live stores are swept.
3. One commit names the new retention checkpoint, and drops the rows that it stands for.

A kill before step 3 leaves only an unlisted folder, and the next writer starts again at step 2.
"""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from threading import Event

import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.embedding.snapshot_index import list_snapshots, update_index
from clickloom_featurestore.features.history import History
from clickloom_featurestore.log.manifest import RetentionCheckpoint
from clickloom_featurestore.log.reader import END_OF_TIME_US, open_log
from clickloom_featurestore.log.tables import CLICKS, DEAD_LETTERS, IMPRESSIONS, UNJOINED
from clickloom_featurestore.log.writer import LogWriter
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.store import EntryStore
from clickloom_featurestore.storage.sweep import IsDead, sweep
from clickloom_workers.pipeline.horizon import STEPS, Admitted, admit, resumed
from clickloom_workers.pipeline.join_state import expired
from clickloom_workers.pipeline.profiles import profiles_before
from clickloom_workers.pipeline.retention_checkpoint import faded, write_checkpoint
from clickloom_workers.runtime.allocators import return_freed_memory


class Retention:
    """Call it from the writer's thread. `drain` waits until the other stages are at rest."""

    def __init__(
        self,
        project: Project,
        writer: LogWriter,
        stores: Callable[[], dict[str, EntryStore]],
        drain: Callable[[], None],
    ) -> None:
        self._project, self._writer, self._stores, self._drain = project, writer, stores, drain
        self._thread, self._closing = ThreadPoolExecutor(1, "retention"), Event()
        self._job: Future[RetentionCheckpoint] | None = None
        if (horizon := resumed(writer.log, project.settings)) != writer.manifest.horizon:
            writer.amend(horizon=horizon)
            writer.flush()

    def close(self) -> None:
        self._closing.set()
        self._thread.shutdown()

    def admit(self, events: pl.DataFrame) -> Admitted:
        """The commit of these events must follow."""
        admitted = admit(events, self._writer.manifest.horizon, self._project.settings)
        self._writer.amend(horizon=admitted.horizon)
        return admitted

    def tend(self, *, wait: bool = False) -> None:
        """Call between commits. With `wait`, it returns once all that is due has been done."""
        self._expire_dead_letters()
        while self._job is not None or self._start():
            assert self._job is not None
            if not (wait or self._job.done()):
                return
            checkpoint, self._job = self._job.result(), None
            self._install(checkpoint)
            return_freed_memory()

    def _start(self) -> bool:
        manifest = self._writer.manifest
        if manifest.horizon.time_us > manifest.start_us:
            # Recovery must never need a row that is about to go.
            self._drain()
            for store in self._stores().values():
                store.flush()
            ends = manifest.ends(IMPRESSIONS, CLICKS)
            self._job = self._thread.submit(self._prepare, manifest.horizon.time_us, ends)
        return self._job is not None

    def _prepare(self, time_us: int, ends: dict[str, int]) -> RetentionCheckpoint:
        with open_log(self._project.log) as log:
            checkpoint = write_checkpoint(History(self._project, log), time_us, self._pause)
        layout = CounterLayout.of(self._project.settings)
        self._sweep("ledger", expired(time_us))
        self._sweep("catalogue", profiles_before(log.folder, time_us))
        self._sweep("counters", faded(layout, time_us, log.manifest.newest_us))
        return replace(checkpoint, ends=ends)

    def _sweep(self, name: str, is_dead: IsDead) -> None:
        store = self._stores()[name]
        steps = sweep(store.disk, is_dead)
        while store.between_flushes(lambda: next(steps, None)) is not None:
            self._pause()

    def _pause(self) -> None:
        if self._closing.is_set():
            raise CancelledError

    def _install(self, checkpoint: RetentionCheckpoint) -> None:
        self._drain()
        # An impression stays while its click is still to come, as seen from the checkpoint.
        earlier = self._writer.log.between(CLICKS, -END_OF_TIME_US, checkpoint.time_us)
        awaited = earlier.filter(pl.col("click_us") >= checkpoint.time_us).select(pl.min("time_us"))
        kept_us = awaited.collect().item() or checkpoint.time_us
        for table in (IMPRESSIONS, CLICKS, UNJOINED):
            self._drop(table, kept_us)
        self._writer.amend(checkpoint=checkpoint)
        self._writer.flush()
        snapshots = list_snapshots(self._project.matrix)
        older = [each for each in snapshots if each.trained_until_us < kept_us]
        update_index(self._project.matrix, dropped=older[:-1])

    def _expire_dead_letters(self) -> None:
        """By the wall clock: a record that could not be read has no time of its own."""
        kept_us = self._project.settings.retention.dead_letters.us
        if kept_us and (segments := self._writer.manifest.table(DEAD_LETTERS).segments):
            before_us = time.time_ns() // 1000 - kept_us
            if segments[0].min_us < before_us - kept_us // STEPS:
                self._drop(DEAD_LETTERS, before_us)
                self._writer.flush()

    def _drop(self, table: str, before_us: int) -> None:
        self._writer.rewrite(
            table,
            lambda segment: segment.min_us < before_us,
            lambda rows: rows.filter(pl.col("time_us") >= before_us).collect(),
        )
