"""A rebuild's work on damaged state: dropping what is lost, and deriving the join's stores."""

from collections import deque
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.catalogue.texts import TextStore
from clickloom_featurestore.catalogue.writer import CatalogueWriter, redate_revisions
from clickloom_featurestore.log.manifest import END_OF_TIME_US, EventCounts, Manifest, Segment
from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.redo import redo
from clickloom_featurestore.log.tables import (
    CATALOGUE,
    CATALOGUE_REDO,
    CLICKS,
    IMPRESSIONS,
    JOIN_REDO,
    UNJOINED,
)
from clickloom_featurestore.log.writer import LogWriter
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.families import hashed_fields
from clickloom_featurestore.storage.keys import hash_fields
from clickloom_featurestore.storage.store import EntryStore
from clickloom_featurestore.storage.sweep import sweep
from clickloom_workers.pipeline.join import LEARNED_UNTIL_US
from clickloom_workers.pipeline.join_state import replay_join_state
from clickloom_workers.pipeline.profiles import profiles_before
from clickloom_workers.pipeline.retention_checkpoint import open_entries


def unusable_parts(project: Project, manifest: Manifest, damaged: Collection[Path]) -> set[Path]:
    """The damaged files, and the folders that cannot be used without them."""
    needs: dict[Path, tuple[str, ...]] = {
        project.join_state: (JOIN_REDO, IMPRESSIONS, CLICKS, UNJOINED),
        project.catalogue: (CATALOGUE_REDO, CATALOGUE),
    }
    if manifest.checkpoint:
        needs[project.log / manifest.checkpoint.folder] = ()
    parts = set(damaged)
    for folder, tables in needs.items():
        files = {project.log / s.file for name in tables for s in manifest.table(name).segments}
        if any(path in files or path.is_relative_to(folder) for path in damaged):
            parts.add(folder)
    return parts


def drop_missing_files(writer: LogWriter) -> set[str]:
    """Unlist the files that this copy of the log lacks. Their events can then be read again.

    Returns the tables that have lost rows.
    """
    before = writer.manifest
    tables = {
        name: replace(
            table, segments=tuple(s for s in table.segments if (writer.folder / s.file).exists())
        )
        for name, table in before.tables.items()
    }
    shortened = {name for name, table in tables.items() if table != before.tables[name]}
    writer.amend(tables=tables)
    if shortened - {JOIN_REDO, CATALOGUE_REDO}:  # or `ingest` would skip the files that had them
        writer.amend(
            sources={name: each for name, each in before.sources.items() if name != "files"}
        )
    lost = {
        name: set(before.table(name).segments) - set(writer.manifest.table(name).segments)
        for name in (IMPRESSIONS, CLICKS)
    }
    if not any(lost.values()):
        return shortened
    impressions, clicks = (sum(s.stop - s.first for s in lost[name]) for name in lost)
    log = writer.log

    def with_impression(rows: pl.LazyFrame) -> pl.DataFrame:
        nonlocal clicks
        found = rows.collect()
        ids = log.impressions(found["id"].to_numpy(), found["time_us"].to_numpy())["id"]
        kept = found.filter(pl.col("id").is_in(ids.implode()))
        clicks += len(found) - len(kept)
        return kept

    spans = [(each.min_us, each.max_us) for each in (*lost[IMPRESSIONS], *lost[CLICKS])]

    def is_near(segment: Segment) -> bool:
        return any(first <= segment.max_us and segment.min_us <= last for first, last in spans)

    writer.rewrite(CLICKS, is_near, with_impression)
    # These could stand for lost rows, which would then be taken for duplicates.
    within = pl.any_horizontal(pl.col("time_us").is_between(*span) for span in spans)
    writer.rewrite(UNJOINED, is_near, lambda rows: rows.filter(~within).collect())
    writer.amend(event_counts=before.event_counts.plus(EventCounts(impressions, clicks), -1))
    return shortened


def derive_join_state(project: Project, log: Log) -> None:
    with EntryStore(project.join_state, project.settings.join.table_bytes) as store:
        replay_join_state(store, log)
        store.advance(log.manifest.ends(JOIN_REDO))


def derive_catalogue(project: Project, writer: LogWriter, shown_us: int, ads_lost: bool) -> None:
    """If the catalogue exists, only its profiles are made again, for a new list of attributes."""
    if is_new := not project.catalogue.exists():
        redate_revisions(writer, shown_us)
    else:
        _drop_profiles(project, writer.log)
    log = writer.log
    with (
        EntryStore(project.catalogue, project.settings.join.table_bytes) as store,
        closing(TextStore(project.catalogue)) as texts,
    ):
        if is_new:
            for changes in log.batches(CATALOGUE, 0, 1 << 16):
                texts.put(changes["value"], 0)
            texts.put(pl.Series(dtype=pl.String), log.manifest.table(CATALOGUE).stop)
        catalogue, ads = CatalogueWriter(store, texts), log.scan(CATALOGUE).filter(is_new)
        deque(catalogue.replay(log, ads, log.scan(IMPRESSIONS), shown_us), maxlen=0)
        deque(catalogue.replay_sightings(log.scan(IMPRESSIONS).filter(is_new), shown_us), maxlen=0)
        if ads_lost:  # the impressions still hold the ads' fields, so those are logged again
            for rows in log.batches(IMPRESSIONS, 0, len(store.table.entries) // 128):
                hashes = hash_fields(rows, hashed_fields(project.settings.attributes))
                found = catalogue.resolve(rows, hashes, writer.log, shown_us, shown_us).changes
                writer.commit({CATALOGUE: found}, EventCounts(), log.manifest.newest_us, {})
        store.advance(
            log.manifest.ends(CATALOGUE_REDO) | ({LEARNED_UNTIL_US: shown_us} if is_new else {})
        )


def _drop_profiles(project: Project, log: Log) -> None:
    memory = project.settings.join.table_bytes
    with EntryStore(project.catalogue, memory) as store:
        redo(store, log, CATALOGUE_REDO)
    with open_entries(project.catalogue, memory) as disk:
        deque(sweep(disk, profiles_before(project.log, END_OF_TIME_US)), maxlen=0)
