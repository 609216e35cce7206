"""Bringing state of an older format to this version's. Every writer does it as it starts.

Format 2 adds checksums, the stream's time, and the tables that a rebuild of the join state needs.
Each step can be repeated, and one commit ends them all, so a kill leaves format 1 or 2.

It also gives some queries other keys. A log that has such a query is migrated and counted again in
a snapshot, which then takes the state's place.
"""

import logging
import shutil
from contextlib import ExitStack, closing

import numpy as np
import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.catalogue.texts import TextStore
from clickloom_featurestore.counters.layout import COUNTER, CounterLayout
from clickloom_featurestore.labels import FORMAT_1_FILE, read_labels
from clickloom_featurestore.log.changed_queries import (
    format_1_form,
    has_changed_queries,
    rows_with_changed_queries,
)
from clickloom_featurestore.log.manifest import FORMAT_VERSION, EventCounts
from clickloom_featurestore.log.reader import Log, open_log
from clickloom_featurestore.log.redo import redo
from clickloom_featurestore.log.stream_time import StreamClock
from clickloom_featurestore.log.tables import (
    CATALOGUE,
    DEAD_LETTERS,
    FORGOTTEN,
    JOIN_REDO,
    UNJOINED,
    schemas,
)
from clickloom_featurestore.log.writer import LogWriter, with_checksum
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.families import QUERY
from clickloom_featurestore.settings.settings import Settings
from clickloom_featurestore.storage.keys import hash_column, hash_fields
from clickloom_featurestore.storage.store import EntryStore
from clickloom_featurestore.storage.sweep import ranges
from clickloom_models.coec import count
from clickloom_models.jit import Array, kernel
from clickloom_workers.maintenance.snapshot import replace_state, snapshot
from clickloom_workers.pipeline.click_outages import relabelled
from clickloom_workers.pipeline.embed import Embed
from clickloom_workers.pipeline.join import LEARNED_UNTIL_US
from clickloom_workers.pipeline.join_state import unjoined
from clickloom_workers.pipeline.pipeline import Pipeline
from clickloom_workers.pipeline.recount import recount
from clickloom_workers.pipeline.retention_checkpoint import (
    clone_checkpoint,
    open_owners,
    owner_entries,
    with_checksums,
)
from clickloom_workers.training.health import read_health

_log = logging.getLogger(__name__)


def migrate(project: Project) -> None:
    """The caller holds the writer lock."""
    if (manifest := project.manifest()).format == FORMAT_VERSION:
        return
    if not has_changed_queries(Log(project.log, manifest)):
        with LogWriter(project.log, manifest.fingerprint) as writer:
            migrate_log(project, writer)
        return
    _log.warning("Counting the log again, since this version gives some of its queries other keys.")
    with snapshot(project, {project.counters}) as copy:
        with LogWriter(copy.log, manifest.fingerprint) as writer:
            migrate_log(copy, writer)
        recount(copy, copy.counters)
        for untouched in (copy.matrix, copy.models, copy.state / "training"):
            shutil.rmtree(untouched, ignore_errors=True)
        replace_state(project, copy)
    (project.state / FORMAT_1_FILE).unlink(missing_ok=True)


def recover(project: Project) -> None:
    """Bring the stores and the matrix up to the log, as a writer would, with no shared memory."""
    migrate(project)
    with ExitStack() as resources:
        embed = Embed(project, resources)
        Pipeline(project, resources, 1, lambda *_: embed).settle()
        with open_log(project.log) as log:
            embed.learn(log, log.manifest.labels)


def migrate_log(project: Project, writer: LogWriter) -> None:
    """The stores and the matrix convert their own files when they are next opened.

    If any query has changed its key, the caller must then count the log again.
    """
    if writer.manifest.format == FORMAT_VERSION:
        return
    _add_checksums(writer)
    _rekey_checkpoint(project.settings, writer)
    for table in (CATALOGUE, DEAD_LETTERS):  # each has a new column
        writer.rewrite(table, lambda _: True, pl.LazyFrame.collect)
    rows = {FORGOTTEN: _last_forget(project)}
    if project.join_state.exists():  # a rebuild leaves out a damaged store
        rows[UNJOINED] = _unjoined_entries(project, writer)
    if project.catalogue.exists():
        with closing(TextStore(project.catalogue)) as texts:
            texts.put(pl.Series(dtype=pl.String), writer.manifest.table(CATALOGUE).stop)
        with EntryStore(project.catalogue, project.settings.join.table_bytes) as store:
            store.advance(
                {LEARNED_UNTIL_US: writer.manifest.newest_us}
            )  # it has learned any outliers
    clock = StreamClock.of_log(writer.log, project.settings)
    writer.amend(newest_us=clock.time_us, hours=clock.stored())
    labels = relabelled(writer.log, project.settings, read_labels(project).closed_us)
    writer.amend(format=FORMAT_VERSION, labels=labels)
    writer.commit(rows, EventCounts(), clock.time_us, {})
    for replaced in (*project.state.glob("*/filter"), project.state / FORMAT_1_FILE):
        replaced.unlink(missing_ok=True)


def _add_checksums(writer: LogWriter) -> None:
    manifest, tables = writer.manifest, {}
    for name, table in manifest.tables.items():
        for segment in table.segments:
            segment.check(writer.folder)
        segments = tuple(with_checksum(writer.folder, each) for each in table.segments)
        tables[name] = replace(table, segments=segments)
    writer.amend(
        tables=tables,
        checkpoint=manifest.checkpoint and with_checksums(writer.folder, manifest.checkpoint),
    )


def _rekey_checkpoint(settings: Settings, writer: LogWriter) -> None:
    """Move counts from old keys to new. Keys are hashes, so only logged rows can name them."""
    if not ((checkpoint := writer.manifest.checkpoint) and has_changed_queries(writer.log)):
        return
    layout, folder = CounterLayout.of(settings), clone_checkpoint(writer.folder, checkpoint)
    with open_owners(folder) as owners, EntryStore(folder, settings.counters.memory.bytes) as store:
        size = max(
            len(store.table.entries) // (4 * len(layout.families) * len(layout.positions)), 1
        )
        for changed in rows_with_changed_queries(writer.log):
            for rows in changed.iter_slices(size):
                hashes = hash_fields(rows, layout.fields)
                owners.write(owner_entries(layout, hashes), {})
                new_keys = layout.keys(hashes)
                hashes[QUERY] = hash_column(pl.Series(map(format_1_form, rows["query"])))
                _move_counts(store, layout.keys(hashes).ravel(), new_keys.ravel())
    writer.amend(checkpoint=with_checksums(writer.folder, replace(checkpoint, folder=folder.name)))


def _move_counts(store: EntryStore, old_keys: Array, new_keys: Array) -> None:
    """Add each old key's entries to its new key's, and delete them. A new key of 0 drops them."""
    differs = old_keys != new_keys
    sources, firsts = np.unique(old_keys[differs], return_index=True)
    moved = store.disk.fetch(sources).view(COUNTER)
    store.between_flushes(lambda: store.disk.delete(np.unique(moved["key"])))
    targets = new_keys[differs][firsts][np.searchsorted(sources, moved["key"])]
    places = store.reserve(targets, moved["slot"].copy())
    _add_counts(store.table.entries.view(COUNTER), places, moved)


@kernel
def _add_counts(entries: Array, places: Array, added: Array) -> None:
    for index, at in enumerate(places):
        if at >= 0:
            count(entries, at, added[index].era, added[index].impressions, False)
            count(entries, at, added[index].era, added[index].clicks, True)


def _last_forget(project: Project) -> pl.DataFrame:
    """Format 1 kept only its time, in the trainer's record."""
    when = read_health(project).forgotten
    return pl.DataFrame(
        [(round(when.timestamp() * 1e6), 0)] if when else [], schemas(())[FORGOTTEN], orient="row"
    )


def _unjoined_entries(project: Project, writer: LogWriter) -> pl.DataFrame:
    with EntryStore(project.join_state, project.settings.join.table_bytes) as store:
        redo(store, writer.log, JOIN_REDO)
        store.flush()
        parts = [unjoined(entries) for _, entries, _ in ranges(store.disk)]
    return pl.concat([pl.DataFrame(schema=schemas(())[UNJOINED]), *parts])
