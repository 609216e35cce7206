"""The retention checkpoint: counters as of the moment where the log's history starts.

    log/base-*/rocksdb   the counters
    log/base-*/owners    for each key made from a user id, that user, so that `forget` can find it

It never changes once the manifest names it. The next is made from a clone.
"""

import secrets
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from clickloom_featurestore.counters.layout import COUNTER, CounterLayout
from clickloom_featurestore.features.history import History
from clickloom_featurestore.log.manifest import RetentionCheckpoint
from clickloom_featurestore.settings.families import USER, hashed_fields
from clickloom_featurestore.settings.settings import Settings
from clickloom_featurestore.storage.atomic_files import sync
from clickloom_featurestore.storage.checksums import checksum_of
from clickloom_featurestore.storage.disk import Disk, clone_entries
from clickloom_featurestore.storage.hash_table import ENTRY
from clickloom_featurestore.storage.rocks import DATABASE
from clickloom_featurestore.storage.sweep import IsDead, sweep
from clickloom_models.coec import FLOOR
from clickloom_models.jit import Array

OWNERS = "owners"


def new_checkpoint_name() -> str:
    return f"base-{secrets.token_hex(6)}"


def family_fingerprints(settings: Settings) -> dict[str, list[Any]]:
    """For each family, all that gives its stored entries their meaning."""
    counters, order = settings.counters, hashed_fields(settings.attributes)
    return {"*": [counters.half_life.us, *counters.positions]} | {
        name: [(family.half_life or counters.half_life).us, *sorted(family.fields, key=order.index)]
        for name, family in settings.families.items()
    }


def user_families(layout: CounterLayout) -> Array:
    return (layout.families["fields"] >> USER & 1).astype(bool)


def open_entries(folder: Path, table_bytes: int) -> closing[Disk]:
    folder.mkdir(parents=True, exist_ok=True)
    return closing(Disk(folder, table_bytes))


def open_owners(checkpoint: Path) -> closing[Disk]:
    return open_entries(checkpoint / OWNERS, 0)


def clone_checkpoint(log_folder: Path, checkpoint: RetentionCheckpoint) -> Path:
    """The folder of a copy that may be changed, since no manifest names it yet."""
    folder = log_folder / new_checkpoint_name()
    for part in ("", OWNERS):
        clone_entries(log_folder / checkpoint.folder / part, folder / part)
    return folder


def write_checkpoint(
    history: History, time_us: int, pause: Callable[[], None] = lambda: None
) -> RetentionCheckpoint:
    """Write the checkpoint for a later moment. `pause` is called now and then, and may raise."""
    settings, earlier = history.project.settings, history.log.manifest.checkpoint
    layout, folder = CounterLayout.of(settings), history.log.folder / new_checkpoint_name()
    if earlier:
        earlier.check(history.log.folder)
        clone_entries(history.log.folder / earlier.folder / OWNERS, folder / OWNERS)
    with open_owners(folder) as owners:
        with history.resume(layout, folder, keep=True) as replay:
            for span in history.spans(layout.fields, stop_us=time_us):
                pause()
                replay.count(span)
                owners.write(owner_entries(layout, span.hashes), {})
            replay.now_us = time_us
        with open_entries(folder, settings.counters.memory.bytes) as entries:
            for dead in sweep(entries, faded(layout, time_us, history.log.manifest.newest_us)):
                pause()
                owners.delete(dead)
    for path in (folder / DATABASE, folder / OWNERS, folder):
        sync(path)
    families = (earlier.families if earlier else {}) | family_fingerprints(settings)
    return with_checksums(history.log.folder, RetentionCheckpoint(folder.name, time_us, families))


def with_checksums(log_folder: Path, checkpoint: RetentionCheckpoint) -> RetentionCheckpoint:
    """Of the files that a clone reads. A filter has its own, and can be made again."""
    folder = log_folder / checkpoint.folder
    paths = (path for name in ("*.sst", "MANIFEST-*", "CURRENT") for path in folder.rglob(name))
    sizes = {path: path.stat().st_size for path in paths}
    files = {p.relative_to(folder).as_posix(): (n, checksum_of(p, n)) for p, n in sizes.items()}
    return replace(checkpoint, files=files)


def faded(layout: CounterLayout, time_us: int, newest_us: int) -> IsDead:
    """Keys that read as null from this moment on, unless they are seen again."""
    half_lives_us = sorted(set(layout.families["half_life_us"].tolist()) - {0.0})
    future_us = 1.1 * newest_us

    def is_dead(entries: Array, starts: Array) -> Array:
        counters = entries.view(COUNTER)
        eras, exponents = counters["era"], np.full(len(entries), 64.0)
        # An entry does not name its family. Take the longest half-life that would not put its era
        # in the future: that is its own, or one that keeps it longer. Era 0 never decays.
        for half_life_us in half_lives_us:
            fits = (eras > 0) & (eras * half_life_us < future_us)
            exponents[fits] = np.minimum(eras[fits] - time_us / half_life_us, 64)
        left = np.add.reduceat(counters["impressions"] * np.exp2(exponents), starts)
        return (left < FLOOR) & (entries["key"][starts] != layout.families["salt"][0])

    return is_dead


def owner_entries(layout: CounterLayout, hashes: Array) -> Array:
    keys = layout.keys(hashes)[user_families(layout)]
    distinct, places = np.unique(keys, return_index=True)
    entries = np.zeros(len(distinct), ENTRY)
    entries["key"], entries["first"] = distinct, hashes[USER][places % max(keys.shape[1], 1)]
    return entries[distinct != 0]
