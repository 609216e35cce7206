"""Checking the state's files, even while a writer runs. This loads no numerical library."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from clickloom_featurestore.embedding.snapshot_index import (
    Snapshot,
    list_snapshots,
    stored_snapshots,
)
from clickloom_featurestore.log.manifest import (
    CATALOGUE_REDO,
    CLICKS,
    IMPRESSIONS,
    JOIN_REDO,
    READERS_LOCK,
    Manifest,
    read_manifest,
    require_replayable,
    require_texts,
)
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.registry import Registry
from clickloom_featurestore.storage.atomic_files import Format, read_record
from clickloom_featurestore.storage.checksums import check_file, check_size, map_checked
from clickloom_featurestore.storage.damage import (
    REBUILD,
    RESTORE_OR_DROP,
    DamageError,
    clear_note,
    raise_if_noted,
)
from clickloom_featurestore.storage.locks import is_locked, shared
from clickloom_featurestore.storage.rocks import (
    DATABASE,
    TEXTS,
    naming_damage,
    open_read_only,
    position_of,
    read_through,
)
from clickloom_featurestore.storage.signals import (
    FILTER,
    SIGNALS,
    UnrecoveredError,
    is_behind,
    published_table,
    shared_folder,
)
from clickloom_featurestore.storage.swap import finish_swap
from clickloom_workers.training.health import read_health

Fault = DamageError | UnrecoveredError
# Small files that their writers start afresh. Only the trainer's record is worth a backup.
RECORDS = ("training/health.json", "replayed.json", "worker.json")
_TABLES = {
    "ledger": (JOIN_REDO,),
    "catalogue": (CATALOGUE_REDO,),
    "counters": (IMPRESSIONS, CLICKS),
}
_ATTEMPTS = 3


class _Part(NamedTuple):
    """`check` is told whether to read all the content, which is `size` bytes."""

    path: Path
    size: int
    check: Callable[[bool], object]
    remedy: str = REBUILD


def verify(project: Project, most_bytes: float = math.inf) -> list[Fault]:
    """Everything that is wrong with the state.

    The log, the matrix and each store is read through only if it has at most `most_bytes`. A larger
    one is checked by its sizes, and by what other commands have noted. With 0, no store is opened.
    """
    finish_swap(project.state)
    with shared(project.log / READERS_LOCK):
        try:
            manifest = read_manifest(project.log)
        except DamageError as error:
            return [error]
        groups = [_log_parts(project, manifest), _matrix_parts(project), _records(project)]
        groups += _stores(project, manifest, opens=most_bytes > 0) if manifest.tables else []
        faults = [fault for group in groups for fault in _faults(list(group), most_bytes)]
        return [*faults, *_registry_damage(project)]


def require_sound(project: Project) -> None:
    """A store that is merely behind the log is sound: a writer brings it up to date."""
    for fault in verify(project):
        if isinstance(fault, DamageError):
            raise fault


def _registry_damage(project: Project) -> list[DamageError]:
    has_published = any(run.result and run.result.published for run in read_health(project).runs)
    if has_published and not project.models.exists():
        return [DamageError(project.models, "it is missing", REBUILD)]
    return Registry(project.models).damage()


def _faults(parts: list[_Part], most_bytes: float) -> Iterator[Fault]:
    whole = sum(part.size for part in parts) <= most_bytes
    for part in parts:
        try:
            part.check(whole)
            clear_note(part.path) if whole else raise_if_noted(part.path, part.remedy)
        except (DamageError, UnrecoveredError) as error:
            yield error


def _size(*paths: Path) -> int:
    size = 1  # so that nothing is read through within a limit of 0
    for path in paths:
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


def _log_parts(project: Project, manifest: Manifest) -> Iterator[_Part]:
    for table in manifest.tables.values():
        for segment in table.segments:
            check = partial(segment.check, project.log)
            yield _Part(project.log / segment.file, segment.size or 1, check, segment.remedy)
    if checkpoint := manifest.checkpoint:
        for name, (size, checksum) in checkpoint.files.items():
            path = project.log / checkpoint.folder / name
            yield _Part(
                path, size, partial(_check_checkpoint_file, path, size, checksum), RESTORE_OR_DROP
            )


def _check_checkpoint_file(path: Path, size: int, checksum: int, whole: bool) -> None:
    check_size(path, size, RESTORE_OR_DROP)
    if whole:
        check_file(path, size, checksum, RESTORE_OR_DROP)


def _matrix_parts(project: Project) -> Iterator[_Part]:
    yield _Part(project.matrix, 0, lambda _: project.require_matrix())
    try:
        snapshots = list_snapshots(project.matrix)
    except DamageError:
        yield _Part(project.matrix, 0, lambda _: list_snapshots(project.matrix))
        snapshots = stored_snapshots(project.matrix)
    for snapshot in snapshots:
        yield _Part(snapshot.path, _size(snapshot.path), partial(_check_snapshot, snapshot))


def _check_snapshot(snapshot: Snapshot, whole: bool) -> None:
    with suppress(FileNotFoundError):  # the writer has just thinned it out
        snapshot.check(whole)


def _records(project: Project) -> Iterator[_Part]:
    for name in RECORDS:
        yield _Part(project.state / name, 0, partial(_check_record, project.state / name))


def _check_record(path: Path, _: bool) -> None:
    read_record(path, Format, 1, REBUILD)


def _stores(project: Project, manifest: Manifest, *, opens: bool) -> Iterator[Iterator[_Part]]:
    for path in (*(project.state / name / DATABASE for name in _TABLES), project.catalogue / TEXTS):
        check = partial(_check_database, project, path) if opens else bool
        yield iter([_Part(path, _size(*path.glob("*.sst")), check)])
    for path in (project.state / name / FILTER for name in _TABLES if manifest.format > 1):
        yield iter([_Part(path, _size(path), partial(_check_filter, path))])


def _check_filter(path: Path, whole: bool) -> None:
    """One that is missing is not missed: a writer makes it, and readers do without."""
    with suppress(FileNotFoundError):
        if whole:
            map_checked(path)


def _check_database(project: Project, path: Path, whole: bool) -> None:
    for _ in range(
        _ATTEMPTS - 1
    ):  # a running writer moves the log and the store apart for a moment
        with suppress(DamageError, UnrecoveredError):
            _check_position(project, path)
            break
        time.sleep(0.02)
    else:
        _check_position(project, path)
    if whole:
        with naming_damage(path):
            read_through(open_read_only(path))


def _check_position(project: Project, path: Path) -> None:
    before = read_manifest(project.log)
    with naming_damage(path):
        position = position_of(open_read_only(path))
    if path.name == TEXTS:
        return require_texts(path, position, before)
    tables, after = _TABLES[path.parent.name], read_manifest(project.log)
    try:
        require_replayable(path, position, before, *tables)
    except DamageError:
        require_replayable(path, position, after, *tables)
    if path.parent != project.join_state and is_behind(position, before.ends(*tables)):
        folder = shared_folder(project.settings.counters.shared_folder)
        signals = path.with_name(SIGNALS)
        if not (published_table(folder, signals) or is_locked(signals)):
            raise UnrecoveredError(path)
