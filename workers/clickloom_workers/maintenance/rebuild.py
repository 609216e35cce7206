"""Recomputing the state from the log, under the present settings.

The work is done on a snapshot, which then takes the state's place. Until then the old one serves.
"""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.embedding.snapshot_index import stored_snapshots
from clickloom_featurestore.features.history import History
from clickloom_featurestore.log.manifest import Labels, Manifest, read_manifest
from clickloom_featurestore.log.stream_time import StreamClock
from clickloom_featurestore.log.tables import (
    CATALOGUE,
    IMPRESSIONS,
)
from clickloom_featurestore.log.writer import LogWriter
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.registry import Registry
from clickloom_featurestore.settings.settings import Settings, differing
from clickloom_featurestore.storage.damage import RESTORE, DamageError
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.errors import ClickloomError
from clickloom_models.text.tokens import AdTexts
from clickloom_workers.maintenance.migrate import migrate_log, recover
from clickloom_workers.maintenance.repair import (
    derive_catalogue,
    derive_join_state,
    drop_missing_files,
    unusable_parts,
)
from clickloom_workers.maintenance.snapshot import replace_state, snapshot
from clickloom_workers.maintenance.verify import RECORDS, verify
from clickloom_workers.pipeline.click_outages import LabelWatch, relabelled
from clickloom_workers.pipeline.embed import Embed
from clickloom_workers.pipeline.recount import recount
from clickloom_workers.pipeline.retention_checkpoint import (
    family_fingerprints,
    write_checkpoint,
)
from clickloom_workers.runtime.progress import OnProgress, ignore_progress
from clickloom_workers.training.health import trainer_lock
from clickloom_workers.training.job import train

_SCORE_ROWS = 1 << 14  # the most that one state of the matrix scores


class Rebuilt(NamedTuple):
    changed: list[str]  # the settings that differed
    relearned_embedding: bool
    model: str | None  # what became of the live model, if it could not stay
    repaired: list[str]  # the files that were damaged


def rebuild(
    project: Project,
    *,
    embedding: bool = False,
    allow_loss: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> Rebuilt:
    """All or nothing. What is damaged is made again, if the log can give it.

    The embedding is learned afresh if its fingerprint has changed, or if asked.
    """
    settings, fingerprint = project.settings, project.settings.fingerprint()
    with project.writer_lock(), ExitStack() as resources:
        old = read_manifest(project.log)
        resources.enter_context(trainer_lock(project))
        changed = differing(old.fingerprint, fingerprint)
        damage = [fault for fault in verify(project) if isinstance(fault, DamageError)]
        if not allow_loss:
            _refuse_losses(old, settings, damage)
        damaged = [Path(fault.path) for fault in damage]
        unusable = unusable_parts(project, old, damaged)
        copy = resources.enter_context(snapshot(project, {project.counters, *unusable}))
        embedding |= any(key.startswith("embedding.") for key in changed)
        embedding = _rebuild_log(copy, old, embedding, on_progress)
        recount(copy, copy.counters, on_progress)
        recover(copy)
        if not (embedding or any(path.is_relative_to(project.matrix) for path in damaged)):
            shutil.rmtree(copy.matrix)
        fits = not embedding and _only_adds(old, settings)
        is_damaged = any(path.is_relative_to(project.models) for path in damaged)
        model = _rebuild_models(copy, fits, is_damaged, on_progress)
        replace_state(project, copy, settings_changed=bool(changed))
        for path in {project.state / name for name in RECORDS} & unusable:
            path.unlink(missing_ok=True)
    return Rebuilt(changed, embedding, model, [str(path) for path in damaged])


def _rebuild_log(copy: Project, old: Manifest, embedding: bool, on_progress: OnProgress) -> bool:
    """With the stores of the join. Returns whether the embedding was learned afresh."""
    settings, fingerprint = copy.settings, copy.settings.fingerprint()
    with LogWriter(copy.log, fingerprint) as writer:
        shortened = drop_missing_files(writer)
        is_checkpoint_usable = old.checkpoint and (copy.log / old.checkpoint.folder).exists()
        writer.amend(
            checkpoint=old.checkpoint
            if is_checkpoint_usable and not _recounted(old, settings)
            else None
        )
        migrate_log(copy, writer)
        clock = StreamClock.of_log(writer.log, settings)
        time_us = max(clock.time_us, old.start_us)
        writer.amend(newest_us=time_us, hours=clock.stored())
        if old.checkpoint and writer.manifest.checkpoint:
            families = old.checkpoint.families | family_fingerprints(settings)
            writer.amend(checkpoint=replace(writer.manifest.checkpoint, families=families))
        elif old.checkpoint:
            checkpoint = write_checkpoint(History(copy, writer.log), old.checkpoint.time_us)
            writer.amend(checkpoint=replace(checkpoint, ends=old.checkpoint.ends))
        if fingerprint["attributes"] != old.fingerprint["attributes"]:
            writer.rewrite(IMPRESSIONS, lambda _: True, pl.LazyFrame.collect)  # with new columns
        writer.amend(labels=relabelled(writer.log, settings, writer.manifest.labels.closed_us))
        writer.flush()
        # A matrix that has learned from an outlier has left later rows with no similarities.
        embedding |= any(each.trained_until_us > time_us for each in stored_snapshots(copy.matrix))
        if embedding:
            _relearn(copy, writer, on_progress)
        if not copy.join_state.exists():
            derive_join_state(copy, writer.log)
        keeps_profiles = _begins_with(fingerprint["attributes"], old.fingerprint["attributes"])
        if not (keeps_profiles and copy.catalogue.exists()):
            derive_catalogue(copy, writer, clock.shown_us, CATALOGUE in shortened)
    return embedding


def _rebuild_models(
    copy: Project, fits: bool, is_damaged: bool, on_progress: OnProgress
) -> str | None:
    """Train a new model if the live one no longer `fits` the features, or was damaged."""
    registry = Registry(copy.models)
    if is_damaged:
        copy.models.mkdir(exist_ok=True)
        registry.repair()
    elif fits or not registry.live_version():
        shutil.rmtree(copy.models, ignore_errors=True)
        return None
    if not fits:
        registry.withdraw()
    return None if registry.live_version() else train(copy, on_progress).reason


def _begins_with(items: list[str], start: list[str]) -> bool:
    return items[: len(start)] == start


def _only_adds(old: Manifest, settings: Settings) -> bool:
    """Whether every counter feature and attribute that a model may use keeps its value."""
    before, after = old.fingerprint, settings.fingerprint()
    families = after["counters.families"]
    return (
        all(before[key] == after[key] for key in ("counters.half_life", "counters.positions"))
        and all(families.get(name) == each for name, each in before["counters.families"].items())
        and set(before["attributes"]) <= set(after["attributes"])
    )


def _recounted(old: Manifest, settings: Settings) -> bool:
    """Whether the retention checkpoint has entries that these settings would misread."""
    stored = old.checkpoint.families if old.checkpoint else {}
    return any(
        stored.get(name, each) != each for name, each in family_fingerprints(settings).items()
    )


def _refuse_losses(old: Manifest, settings: Settings, damage: list[DamageError]) -> None:
    for fault in damage:
        if RESTORE in fault.remedy:
            raise fault
    losses = []
    attributes = old.fingerprint.get("attributes", ())
    if dropped := [name for name in attributes if name not in settings.attributes]:
        losses.append(f"the logged values of {', '.join(dropped)}")
    if _recounted(old, settings):
        losses.append("the counts of the rows that retention.log has dropped")
    if losses:
        raise ClickloomError(
            f"This rebuild would lose {', and '.join(losses)}. Put those settings back, or "
            "make a backup and add --allow-loss. Nothing has been changed."
        )


def _relearn(copy: Project, writer: LogWriter, on_progress: OnProgress) -> None:
    """As in the pipeline, a row is scored by a matrix that knows only windows closed by then."""
    log, watch = writer.log, LabelWatch(copy.settings, Labels())
    total = log.manifest.table(IMPRESSIONS).stop
    size = int(np.clip(total // 64, 256, _SCORE_ROWS))
    shutil.rmtree(copy.matrix)
    with ExitStack() as resources:
        embed = Embed(copy, resources)

        def score(rows: pl.LazyFrame) -> pl.DataFrame:
            parts = []
            for part in rows.drop(SIMILARITY_FEATURES).collect().iter_slices(size):
                if (first_us := int(part["time_us"].to_numpy().min())) <= log.manifest.newest_us:
                    embed.learn(log, watch.update(log, first_us))
                parts.append(embed.scored(part, AdTexts.of_frame(part)))
                on_progress(part["seq"][-1], total)
            return pl.concat(parts)

        writer.rewrite(IMPRESSIONS, lambda _: True, score)
        embed.learn(log, log.manifest.labels)
    writer.flush()
