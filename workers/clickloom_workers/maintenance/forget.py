"""Removing people from the state.

Their impressions stay as bare rows: an ad, a position, a time and a click. So the ads' counters
stand, and the state becomes what it would be had those events come with no other field.
"""

import shutil
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.catalogue.entries import USER_SALT, owner_keys
from clickloom_featurestore.counters.layout import COUNTER, CounterLayout
from clickloom_featurestore.log.manifest import FORGOTTEN, EventCounts
from clickloom_featurestore.log.tables import CATALOGUE_REDO, DEAD_LETTERS, IMPRESSIONS
from clickloom_featurestore.log.writer import LogWriter
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.families import AD_FIELDS, text_fields
from clickloom_featurestore.settings.settings import Settings
from clickloom_featurestore.storage.disk import Disk
from clickloom_featurestore.storage.hash_table import ENTRY
from clickloom_featurestore.storage.keys import hash_column, hash_fields
from clickloom_featurestore.storage.sweep import sweep
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_workers.maintenance.migrate import recover
from clickloom_workers.maintenance.snapshot import replace_state, snapshot
from clickloom_workers.maintenance.verify import require_sound
from clickloom_workers.pipeline.dead_letter_users import are_theirs, fingerprints
from clickloom_workers.pipeline.retention_checkpoint import (
    clone_checkpoint,
    open_entries,
    open_owners,
    user_families,
    with_checksums,
)
from clickloom_workers.training.health import trainer_lock

_LETTERS_AT_ONCE = 1024
_ROUNDING = 1e-12  # of a sum: what is left below this was all theirs


class Forgotten(NamedTuple):
    impressions: int
    dead_letters: int
    counters: int


def forget(project: Project, user_ids: Sequence[str], *, dry_run: bool = False) -> Forgotten:
    """All or nothing. It takes the writer lock, and waits for readers of the log.

    A dry run does the same work on a copy and throws that away, so a writer may run beside it.
    """
    users = pl.Series([each.strip() for each in user_ids], dtype=pl.String)
    if users.is_empty() or "" in users:
        raise ClickloomError("A user id is empty. Give each as it is in the events.")
    settings, hashes = project.settings, hash_column(users)
    project.manifest()
    require_sound(project)
    with (
        nullcontext() if dry_run else project.writer_lock(),
        nullcontext() if dry_run else trainer_lock(project),
        snapshot(project) as copy,
    ):
        recover(copy)
        with LogWriter(copy.log, settings.fingerprint()) as writer:
            rows = _strip_impressions(writer, users, settings)
            letters = _drop_dead_letters(writer, fingerprints(users), settings)
            writer.rewrite(CATALOGUE_REDO, lambda _: True, lambda _: pl.DataFrame())  # all flushed
            older_keys = _erase_from_checkpoint(writer, rows, hashes, settings)
            people = pl.DataFrame({"time_us": time.time_ns() // 1000, "user": fingerprints(users)})
            writer.commit({FORGOTTEN: people}, EventCounts(), writer.manifest.newest_us, {})
        with open_entries(copy.counters, settings.counters.memory.bytes) as entries:
            counters = _erase(entries, rows, older_keys, writer.manifest.newest_us + 1, settings)
        with open_entries(copy.catalogue, settings.join.table_bytes) as profiles:
            profiles.delete(np.unique(owner_keys(USER_SALT, hashes)))
            profiles.compact()
        for untouched in (copy.matrix, copy.models):
            shutil.rmtree(untouched, ignore_errors=True)
        (copy.state / "training").mkdir(exist_ok=True)  # replaces the trainer's cache and candidate
        if not dry_run:
            replace_state(project, copy)
    return Forgotten(len(rows), letters, counters)


def _personal_columns(settings: Settings) -> list[str]:
    kept = ("ad_id", *AD_FIELDS)
    return [name for name in text_fields(settings.attributes) if name not in kept]


def _strip_impressions(writer: LogWriter, users: pl.Series, settings: Settings) -> pl.DataFrame:
    """Returns the rows as they were, with their labels."""
    log, theirs = writer.log, pl.col("user_id").is_in(users.implode()).fill_null(False)
    rows = log.with_labels(log.scan(IMPRESSIONS).filter(theirs).collect(engine="streaming"))
    personal = pl.col(*_personal_columns(settings), *SIMILARITY_FEATURES)
    writer.rewrite(
        IMPRESSIONS,
        lambda segment: rows["seq"].is_between(segment.first, segment.stop, "left").any(),
        lambda part: part.with_columns(pl.when(~theirs).then(personal).name.keep()).collect(),
    )
    return rows


def _drop_dead_letters(writer: LogWriter, users: Array, settings: Settings) -> int:
    parts = writer.log.batches(DEAD_LETTERS, 0, _LETTERS_AT_ONCE)
    theirs = (letters["seq"].filter(are_theirs(letters, users, settings)) for letters in parts)
    found = pl.concat([pl.Series(dtype=pl.Int64), *theirs])
    writer.rewrite(
        DEAD_LETTERS,
        lambda segment: found.is_between(segment.first, segment.stop, "left").any(),
        lambda part: part.filter(~pl.col("seq").is_in(found.implode())).collect(),
    )
    return len(found)


def _erase_from_checkpoint(
    writer: LogWriter, rows: pl.DataFrame, users: Array, settings: Settings
) -> Array:
    """Returns their keys that it held. The rows that made those may have left the log."""
    keys = np.zeros(0, np.uint64)
    if checkpoint := writer.manifest.checkpoint:
        folder = clone_checkpoint(writer.folder, checkpoint)
        with open_owners(folder) as owners:
            keys = np.concatenate([keys, *sweep(owners, lambda c, _: np.isin(c["first"], users))])
            owners.compact()
        with open_entries(folder, settings.counters.memory.bytes) as entries:
            _erase(entries, rows, keys, checkpoint.time_us, settings)
        writer.amend(
            checkpoint=with_checksums(writer.folder, replace(checkpoint, folder=folder.name))
        )
    return keys


def _erase(disk: Disk, rows: pl.DataFrame, keys: Array, before_us: int, settings: Settings) -> int:
    """Delete their own keys, and count those. Take their rows out of the keys that they share."""
    layout = CounterLayout.of(settings)
    rows = rows.filter(pl.col("time_us") < before_us)
    full = layout.keys(hash_fields(rows, layout.fields))
    bare = layout.keys(hash_fields(rows.drop(_personal_columns(settings)), layout.fields))
    is_own = user_families(layout)
    own = np.setdiff1d(np.append(keys, full[is_own]), np.zeros(1, np.uint64))
    held = len(np.unique(disk.fetch(own)["key"]))
    family, row = np.nonzero((full != bare) & ~is_own[:, None])
    half_lives_us = layout.families["half_life_us"][family]
    events = pl.DataFrame(
        {
            "key": full[family, row],
            "slot": layout.slots(rows["position"].to_numpy())[row],
            "time": rows["time_us"].to_numpy()[row]
            / np.where(half_lives_us, half_lives_us, np.inf),
            "clicked": (rows["click_us"] < before_us).fill_null(False).to_numpy()[row],
        }
    )
    entries = _without(disk.fetch(np.unique(full[family, row])).view(COUNTER), events)
    left = entries[entries["impressions"] > 0]
    disk.write(left.view(ENTRY), disk.position)
    disk.delete(np.union1d(own, np.setdiff1d(entries["key"], left["key"])))
    disk.compact()
    return held


def _without(entries: Array, events: pl.DataFrame) -> Array:
    """The reverse of `coec.count`. Time is in half-lives."""
    stored = pl.DataFrame({name: entries[name].copy() for name in ("key", "slot", "era")})
    pairs = stored.with_row_index().join(events, on=("key", "slot"))
    at, weights = pairs["index"].to_numpy(), np.exp2((pairs["time"] - pairs["era"]).to_numpy())
    for name, amounts in (
        ("impressions", weights),
        ("clicks", weights * pairs["clicked"].to_numpy()),
    ):
        left = entries[name] - np.bincount(at, amounts, len(entries))
        entries[name] = np.where(left > _ROUNDING * entries[name], left, 0)
    return entries
