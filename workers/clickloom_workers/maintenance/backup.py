"""Backing the state up, and restoring it."""

import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from clickloom_featurestore.log.manifest import read_manifest
from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.settings import differing
from clickloom_featurestore.storage.damage import DamageError
from clickloom_models.errors import ClickloomError
from clickloom_workers.maintenance.backup_store import (
    BackupStore,
    Entry,
    Index,
    digest_of,
    open_backup_store,
)
from clickloom_workers.maintenance.migrate import recover
from clickloom_workers.maintenance.snapshot import replace_state, snapshot
from clickloom_workers.maintenance.verify import require_sound


class Copied(NamedTuple):
    created: datetime
    impressions: int
    files: int
    bytes: int
    copied_bytes: int


class NoBackupError(ClickloomError):
    """The place can be reached, and holds no finished backup."""


def backup(project: Project, target: Path | str) -> Copied:
    """Make `target` hold the state as of now. A writer may carry on beside it.

    Damaged state is refused, and what is damaged in `target` is sent again.
    """
    require_sound(project)
    with open_backup_store(target) as store, snapshot(project) as copy:
        if store.folder and store.folder.is_relative_to(project.state):
            raise ClickloomError(f"{store.name} is inside the state folder. Choose another place.")
        manifest, previous = read_manifest(copy.log), _sound_index(store)
        log = Log(copy.log, manifest)
        if previous:
            _require_successor(log, previous, store.name)
        stop = manifest.table(IMPRESSIONS).stop
        earlier = previous.files if previous else ()
        entries, copied_bytes = _entries(copy.state, earlier), 0
        if previous is None and store.has_index():
            _require_common_file(store, entries)
        wanted = {entry.digest for entry in entries} & {entry.digest for entry in earlier}
        stored = set(filter(store.get, wanted))
        for entry in entries:
            if entry.digest not in stored:
                store.put(copy.state / entry.path, entry.digest)
                stored.add(entry.digest)
                copied_bytes += entry.size
        sizes = store.sizes()
        if _sound_index(store) != previous or any(sizes.get(e.digest) != e.size for e in entries):
            raise ClickloomError(
                f"Another backup was written to {store.name} meanwhile, and stands. "
                "Let only one project back up to each place."
            )
        index = Index(
            created=datetime.now(UTC),
            fingerprint=manifest.fingerprint,
            impressions=manifest.event_counts.impressions,
            last_row=_row(log, stop - 1),
            files=entries,
        )
        store.commit(index)
        return _summary(index, copied_bytes)


def restore(project: Project, source: Path | str) -> Copied:
    """Fill a project that has no state. It takes the writer lock, and is all or nothing."""
    project.require_no_writer()
    with project.writer_lock(), project.scratch() as scratch:
        if read_manifest(project.log).tables or any(project.models.glob("*/model.npz")):
            raise ClickloomError(
                f"{project.state} holds state already. Move it away, or restore into a new project."
            )
        copy = Project(scratch, project.settings)
        with open_backup_store(source) as store:
            index = _download(store, copy)
        recover(copy)
        replace_state(project, copy)
        return _summary(index, sum(entry.size for entry in index.files))


def verify_backup(place: Path | str) -> list[DamageError]:
    """Read every file of a backup, and return those that are missing or changed."""
    with open_backup_store(place) as store:
        while True:
            try:
                index = _finished_index(store)
            except DamageError as error:
                return [error]
            faults = [store.damage(entry) for entry in index.files if not store.get(entry.digest)]
            if not faults or store.index() == index:  # else a newer backup has taken its place
                return faults


def _sound_index(store: BackupStore) -> Index | None:
    with suppress(DamageError):
        return store.index()
    return None


def _require_common_file(store: BackupStore, entries: tuple[Entry, ...]) -> None:
    """With its index damaged, only that can tell that a backup is this project's."""
    if not {entry.digest for entry in entries if entry.size > 1024} & store.sizes().keys():
        raise ClickloomError(
            f"The backup in {store.name} has a damaged index, and no file in common with this "
            "project. Choose another place, or delete that backup first."
        )


def _require_successor(log: Log, previous: Index, place: str) -> None:
    """A backup gives way only to a later state of its own project, or of a replica."""
    impressions, last = log.manifest.event_counts.impressions, previous.last_row
    remedy = "Choose another place, or delete that backup first."
    if previous.impressions > impressions:
        raise ClickloomError(
            f"The backup in {place} has {previous.impressions:,} impressions, and this project "
            f"only {impressions:,}. {remedy}"
        )
    if last and _row(log, last[0]) not in (last, None):
        raise ClickloomError(f"The backup in {place} holds another project's events. {remedy}")


def _row(log: Log, seq: int) -> tuple[int, int] | None:
    """None if there is no such impression, as after retention."""
    ids = log.numbered(IMPRESSIONS, seq, seq + 1).select("id").collect()["id"]
    return (seq, ids[0]) if len(ids) else None


def _entries(state: Path, earlier: tuple[Entry, ...]) -> tuple[Entry, ...]:
    """A file with the name, size and time that it had in the last backup is not read again."""
    known = {(entry.path, entry.size, entry.modified_ns): entry.digest for entry in earlier}
    entries = []
    for path in sorted(filter(Path.is_file, state.rglob("*"))):
        status = path.stat()
        facts = path.relative_to(state).as_posix(), status.st_size, status.st_mtime_ns
        with path.open("rb") as file:
            entries.append(Entry(*facts, known.get(facts) or digest_of(file)))
    return tuple(entries)


def _download(store: BackupStore, copy: Project) -> Index:
    """If a newer backup takes this one's place meanwhile, go on with that."""
    fetched: dict[str, Path] = {}
    while True:
        index = _usable_index(store, copy)
        for entry in index.files:
            if entry.digest not in fetched:
                if not store.get(entry.digest, copy.folder / entry.digest):
                    break
                fetched[entry.digest] = copy.folder / entry.digest
        else:
            break
        if store.index() == index:
            raise store.damage(entry)
    placed: dict[str, Path] = {}
    for entry in index.files:
        (path := copy.state / entry.path).parent.mkdir(parents=True, exist_ok=True)
        if entry.digest in placed:
            shutil.copyfile(placed[entry.digest], path)
        else:
            placed[entry.digest] = fetched[entry.digest].rename(path)
    return index


def _finished_index(store: BackupStore) -> Index:
    if (index := store.index()) is None:
        raise NoBackupError(f"{store.name} holds no finished backup. Check the place.")
    return index


def _usable_index(store: BackupStore, project: Project) -> Index:
    index = _finished_index(store)
    if changed := differing(index.fingerprint, project.settings.fingerprint()):
        raise ClickloomError(
            f"The backup in {store.name} was made with other values of {', '.join(changed)}. "
            "Restore with those (its clickloom-backup.json lists them under shape), then change "
            "them and run `clickloom rebuild`."
        )
    return index


def _summary(index: Index, copied_bytes: int) -> Copied:
    size = sum(entry.size for entry in index.files)
    return Copied(index.created, index.impressions, len(index.files), size, copied_bytes)
