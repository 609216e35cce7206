"""Checking the state's files, even while a writer runs. This loads no numerical library."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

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
from clickloom_featurestore.storage.checksums import check_file, map_checked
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
# Small files that their writers can start afresh.
RECORDS = ("training/health.json", "replayed.json", "worker.json")
_TABLES = {
    "ledger": (JOIN_REDO,),
    "catalogue": (CATALOGUE_REDO,),
    "counters": (IMPRESSIONS, CLICKS),
}
_ATTEMPTS = 3


_Check = tuple[Path, Callable[[bool], object]]  # the function is told whether to read all content


def verify(project: Project, most_bytes: float = math.inf) -> list[Fault]:
    """Everything that is wrong with the state.

    The log, the matrix and each store is read through only if it has under `most_bytes`. A larger
    one is checked by its sizes, and by what other commands have noted. With 0, no store is opened.
    """
    finish_swap(project.state)
    with shared(project.log / READERS_LOCK):
        try:
            manifest = read_manifest(project.log)
        except DamageError as error:
            return [error]
        parts = [_log_checks(project, manifest), _matrix_checks(project)]
        parts += [
            [(project.state / name, partial(_check_record, project.state / name))]
            for name in RECORDS
        ]
        parts += [
            [check] for check in _store_checks(project, opens=most_bytes > 0) if manifest.tables
        ]
        faults = [fault for checks in parts for fault in _faults(checks, most_bytes)]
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


def _faults(checks: list[_Check], most_bytes: float) -> Iterator[Fault]:
    size = 0
    for file in (file for path, _ in checks for file in (path, *path.glob("*.sst"))):
        with suppress(FileNotFoundError):
            size += file.stat().st_size
    for path, check in checks:
        try:
            check(whole := size < most_bytes)
            clear_note(path) if whole else raise_if_noted(path)
        except (DamageError, UnrecoveredError) as error:
            yield error


def _log_checks(project: Project, manifest: Manifest) -> list[_Check]:
    segments = (segment for table in manifest.tables.values() for segment in table.segments)
    checks: list[_Check] = [(project.log / s.file, partial(s.check, project.log)) for s in segments]
    if checkpoint := manifest.checkpoint:
        for name, (size, checksum) in checkpoint.files.items():
            path = project.log / checkpoint.folder / name
            checks.append((path, partial(check_file, path, size, checksum, RESTORE_OR_DROP)))
    return checks


def _matrix_checks(project: Project) -> list[_Check]:
    def check_folder(_: bool) -> None:
        project.require_matrix()
        list_snapshots(project.matrix)

    def check(snapshot: Snapshot, whole: bool) -> None:
        with suppress(FileNotFoundError):  # the writer has just thinned it out
            snapshot.check(whole)

    snapshots = stored_snapshots(project.matrix)
    with suppress(DamageError):  # of the list, which `check_folder` reports
        snapshots = list_snapshots(project.matrix)
    return [(project.matrix, check_folder), *((s.path, partial(check, s)) for s in snapshots)]


def _check_record(path: Path, _: bool) -> None:
    read_record(path, Format, 1, REBUILD)


def _store_checks(project: Project, *, opens: bool) -> Iterator[_Check]:
    def check_database(path: Path, whole: bool) -> None:
        if opens:
            _check_position_patiently(project, path)
        if whole:
            with naming_damage(path):
                read_through(open_read_only(path))

    def check_filter(path: Path, whole: bool) -> None:
        if whole and path.exists():  # a writer makes a missing one, and readers do without
            map_checked(path)

    for path in (*(project.state / name / DATABASE for name in _TABLES), project.catalogue / TEXTS):
        yield path, partial(check_database, path)
    for path in (project.state / name / FILTER for name in _TABLES):
        yield path, partial(check_filter, path)


def _check_position_patiently(project: Project, path: Path) -> None:
    """A running writer moves the log and the store apart for a moment."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(DamageError, UnrecoveredError):
            return _check_position(project, path)
        time.sleep(0.02)
    _check_position(project, path)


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
