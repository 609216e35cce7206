"""A rebuild's work on damaged state: dropping what is lost, and deriving the join's stores."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.catalogue.texts import TextStore
from clickloom_featurestore.catalogue.writer import CatalogueWriter
from clickloom_featurestore.log.manifest import EventCounts, Manifest, Segment
from clickloom_featurestore.log.reader import Log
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
from clickloom_featurestore.storage.store import EntryStore
from clickloom_workers.pipeline.join_state import replay_join_state


def unusable_parts(project: Project, manifest: Manifest, damaged: Collection[Path]) -> set[Path]:
    """The damaged files, and the folders that cannot be used without them."""
    needs: dict[Path, tuple[str, ...]] = {
        project.join_state: (JOIN_REDO, IMPRESSIONS, CLICKS, UNJOINED),
        project.catalogue: (CATALOGUE_REDO,),
    }
    if manifest.checkpoint:
        needs[project.log / manifest.checkpoint.folder] = ()
    parts = set(damaged)
    for folder, tables in needs.items():
        files = {project.log / s.file for name in tables for s in manifest.table(name).segments}
        if any(path in files or path.is_relative_to(folder) for path in damaged):
            parts.add(folder)
    return parts


def drop_missing_files(writer: LogWriter) -> None:
    """Unlist the files that this copy of the log lacks. Their events can then be read again."""
    before = writer.manifest
    tables = {
        name: replace(
            table, segments=tuple(s for s in table.segments if (writer.folder / s.file).exists())
        )
        for name, table in before.tables.items()
    }
    writer.amend(tables=tables)
    lost = {
        name: set(before.table(name).segments) - set(writer.manifest.table(name).segments)
        for name in (IMPRESSIONS, CLICKS)
    }
    if not any(lost.values()):
        return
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
    sources = {name: each for name, each in before.sources.items() if name != "files"}
    writer.amend(
        event_counts=before.event_counts.plus(EventCounts(impressions, clicks), -1), sources=sources
    )


def derive_join_state(project: Project, log: Log) -> None:
    with EntryStore(project.join_state, project.settings.join.table_bytes) as store:
        replay_join_state(store, log)
        store.advance(log.manifest.ends(JOIN_REDO))


def derive_ads(project: Project, log: Log) -> None:
    """The catalogue, but for its profiles."""
    with (
        EntryStore(project.catalogue, project.settings.join.table_bytes) as store,
        closing(TextStore(project.catalogue)) as texts,
    ):
        for changes in log.batches(CATALOGUE, 0, len(store.table.entries) // 32):
            CatalogueWriter(store, texts).replay(changes)
        texts.put(pl.Series(dtype=pl.String), log.manifest.table(CATALOGUE).stop)
        store.advance(log.manifest.ends(CATALOGUE_REDO))
