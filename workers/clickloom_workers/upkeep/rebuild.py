"""Recomputing the state from the log, under the present settings.

The work is done on a snapshot, which then takes the state's place. Until then the old one serves.
"""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.catalogue.writer import CatalogueWriter
from clickloom_featurestore.cells.redo import redo
from clickloom_featurestore.cells.store import CellStore
from clickloom_featurestore.cells.sweep import sweep
from clickloom_featurestore.counter_layout import CounterLayout
from clickloom_featurestore.counters import Counters
from clickloom_featurestore.families import AD, hashed_fields
from clickloom_featurestore.history import History, open_history
from clickloom_featurestore.keys import hash_fields
from clickloom_featurestore.labels import read_labels, write_labels
from clickloom_featurestore.log.manifest import Manifest, read_manifest
from clickloom_featurestore.log.reader import END_OF_TIME_US, Log
from clickloom_featurestore.log.tables import (
    CATALOGUE_REDO,
    CLICKS,
    IMPRESSIONS,
    schemas,
)
from clickloom_featurestore.log.writer import LogWriter
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry import Registry
from clickloom_featurestore.settings import Settings, differing
from clickloom_featurestore.swap import swap_in
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.errors import ClickloomError
from clickloom_models.text.tokens import AdTexts
from clickloom_workers.stages.embed import Embed
from clickloom_workers.training.health import trainer_lock
from clickloom_workers.training.job import train
from clickloom_workers.upkeep.base import fold_base, key_meanings, open_cells
from clickloom_workers.upkeep.profiles import profiles_before
from clickloom_workers.upkeep.snapshot import recover, snapshot

Progress = Callable[[int, int], None]
_SCORE_ROWS = 1 << 14  # the most that one state of the matrix scores


class Rebuilt(NamedTuple):
    changed: list[str]  # the settings that differed
    relearned_embedding: bool
    model: str | None  # what became of the live model, if it no longer fitted


def rebuild(
    project: Project,
    *,
    embedding: bool = False,
    allow_loss: bool = False,
    on_progress: Progress = lambda done, total: None,
) -> Rebuilt:
    """All or nothing. The embedding is learned afresh if its shape has changed, or if asked."""
    settings, shape = project.settings, project.settings.shape()
    with project.writer_lock(), trainer_lock(project), snapshot(project) as copy:
        old = read_manifest(copy.log)
        changed = differing(old.shape, shape)
        if (losses := _losses(old, settings)) and not allow_loss:
            raise ClickloomError(
                f"This rebuild would lose {', and '.join(losses)}. Put those settings back, or "
                "make a backup and add --allow-loss. Nothing has been changed."
            )
        embedding |= any(key.startswith("embedding.") for key in changed)
        with LogWriter(copy.log, shape) as writer:
            if "attributes" in changed:
                _change_columns(writer, settings)
            if embedding:
                _relearn(copy, writer, on_progress)
            if old.base and _recounted(old, settings):
                writer.amend(base=None)
                writer.amend(base=fold_base(History(copy, writer.log), old.base.time_us))
            elif old.base:
                families = old.base.families | key_meanings(settings)
                writer.amend(base=replace(old.base, families=families))
            if not _begins_with(shape["attributes"], old.shape["attributes"]):
                _recount_profiles(copy, writer.log)
        _recount(copy, on_progress)
        recover(copy)
        model = None
        if (embedding or not _only_adds(old, settings)) and Registry(copy.models).live_version():
            Registry(copy.models).withdraw()
            model = train(copy, on_progress).reason
        else:
            shutil.rmtree(copy.models, ignore_errors=True)
        if not embedding:
            shutil.rmtree(copy.matrix)
        shutil.rmtree(copy.state / "scratch", ignore_errors=True)
        swap_in(project.state, copy.state, reshaped=bool(changed))
    return Rebuilt(changed, embedding, model)


def _begins_with(items: list[str], start: list[str]) -> bool:
    return items[: len(start)] == start


def _only_adds(old: Manifest, settings: Settings) -> bool:
    """Whether every counter feature and attribute that a model may use keeps its value."""
    before, after = old.shape, settings.shape()
    families = after["counters.families"]
    return (
        all(before[key] == after[key] for key in ("counters.half_life", "counters.positions"))
        and all(families.get(name) == each for name, each in before["counters.families"].items())
        and set(before["attributes"]) <= set(after["attributes"])
    )


def _recounted(old: Manifest, settings: Settings) -> bool:
    """Whether the base has cells that these settings would misread."""
    stored = old.base.families if old.base else {}
    return any(stored.get(name, each) != each for name, each in key_meanings(settings).items())


def _losses(old: Manifest, settings: Settings) -> list[str]:
    losses = []
    if dropped := [name for name in old.shape["attributes"] if name not in settings.attributes]:
        losses.append(f"the logged values of {', '.join(dropped)}")
    if _recounted(old, settings):
        losses.append("the counts of the rows that retention.log has dropped")
    return losses


def _change_columns(writer: LogWriter, settings: Settings) -> None:
    schema = pl.Schema({"seq": pl.Int64(), **schemas(settings.attributes)[IMPRESSIONS]})

    def change(rows: pl.LazyFrame) -> pl.DataFrame:
        return rows.match_to_schema(
            schema, missing_columns="insert", extra_columns="ignore"
        ).collect()

    writer.rewrite(IMPRESSIONS, lambda _: True, change)
    writer.flush()


def _relearn(copy: Project, writer: LogWriter, on_progress: Progress) -> None:
    """As in the pipeline, a row is scored by a matrix that knows only windows closed by then."""
    labels, total = read_labels(copy), writer.manifest.table(IMPRESSIONS).stop
    size = int(np.clip(total // 64, 256, _SCORE_ROWS))
    shutil.rmtree(copy.matrix)
    with ExitStack() as resources:
        embed = Embed(copy, resources)

        def score(rows: pl.LazyFrame) -> pl.DataFrame:
            parts = []
            for part in rows.drop(SIMILARITY_FEATURES).collect().iter_slices(size):
                embed.learn(int(part["time_us"].to_numpy().min()))
                parts.append(embed.scored(part, AdTexts.of_frame(part)))
                on_progress(part["seq"][-1], total)
            return pl.concat(parts)

        writer.rewrite(IMPRESSIONS, lambda _: True, score)
        embed.learn(labels.closed_us + copy.settings.join.window.us)
    write_labels(copy, labels)
    writer.flush()


def _recount_profiles(copy: Project, log: Log) -> None:
    """A profile's cells are numbered by attribute. The ads' entries stay as they are."""
    memory, fields = copy.settings.join.table_bytes, hashed_fields(copy.settings.attributes)
    with CellStore(copy.catalogue, memory) as store:
        redo(store, log, CATALOGUE_REDO)
    with open_cells(copy.catalogue, memory) as disk:
        for _ in sweep(disk, profiles_before(copy.log, END_OF_TIME_US)):
            pass
    with (
        CellStore(copy.catalogue, memory) as store,
        closing(CatalogueWriter(copy.catalogue, store)) as catalogue,
    ):
        for rows in log.batches(IMPRESSIONS, 0, len(store.table.cells) // (4 * len(fields))):
            hashes = hash_fields(rows, fields)
            hashes[AD] = 0
            catalogue.resolve(rows, hashes, log)


def _recount(copy: Project, on_progress: Progress) -> None:
    shutil.rmtree(copy.counters, ignore_errors=True)
    layout, memory = CounterLayout.of(copy.settings), copy.settings.counters.memory.bytes
    with open_history(copy) as history:
        manifest, done = history.log.manifest, 0
        with history.resume(layout, copy.counters, keep=True) as replay:
            for span in history.spans(layout.fields):
                replay.count(span)
                on_progress(done := done + len(span.impressions), manifest.tallies.impressions)
    with CellStore(copy.counters, memory, most_cells=1) as store:
        Counters(layout, store).advance_clock(manifest.newest_us)
        store.position = {name: manifest.table(name).stop for name in (IMPRESSIONS, CLICKS)}
