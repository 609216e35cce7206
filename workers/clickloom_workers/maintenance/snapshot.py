"""A private, consistent copy of the state, made of links, while a writer may be running.

It is what a kill would have left: every store at or behind the manifest, with the rows that bring
it up to date.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clickloom_featurestore.embedding.snapshot_index import stored_snapshots
from clickloom_featurestore.labels import FORMAT_1_FILE
from clickloom_featurestore.log.manifest import (
    READERS_LOCK,
    Manifest,
    read_manifest,
    write_manifest,
)
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import CATALOGUE_REDO, JOIN_REDO
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.locks import exclusive
from clickloom_featurestore.storage.rocks import DATABASE, TEXTS, open_read_only, position_of
from clickloom_featurestore.storage.rocks_clone import clone_database
from clickloom_featurestore.storage.swap import finish_swap, swap_in
from clickloom_models.errors import ClickloomError

_ATTEMPTS = 50
_SMALL_FILES = ("replayed.json", FORMAT_1_FILE, "training/health.json")


@contextmanager
def snapshot(project: Project, without: Collection[Path] = ()) -> Iterator[Project]:
    """One at a time: another waits its turn. The copy lasts as long as the block.

    `without` are files, and folders of stores or of the retention checkpoint, to leave out.
    """
    finish_swap(project.state)
    if not read_manifest(project.log).tables:
        raise ClickloomError(f"{project.state} holds no events yet. Check the project folder.")
    with exclusive(project.state / "snapshot.lock"), project.scratch() as scratch:
        copy = Project(scratch, project.settings)
        for _ in range(_ATTEMPTS):
            shutil.rmtree(copy.state, ignore_errors=True)
            if _try_copy(project, copy, without):
                break
        else:
            raise ClickloomError(f"The stores in {project.state} are never at rest. Try again.")
        yield copy


def replace_state(project: Project, copy: Project, *, settings_changed: bool = False) -> None:
    """Each part that the copy has takes the place of the project's."""
    shutil.rmtree(copy.state / "scratch", ignore_errors=True)
    for lock in copy.state.glob("*.lock"):
        lock.unlink()
    swap_in(project.state, copy.state, settings_changed=settings_changed)


def _try_copy(project: Project, copy: Project, without: Collection[Path]) -> bool:
    copy.log.mkdir(parents=True)
    with open_log(project.log) as before:
        # 1. What must not be ahead of the manifest.
        for store in (project.join_state, project.catalogue, project.counters):
            if (store / DATABASE).exists() and store not in without:
                clone_database(store / DATABASE, copy.state / store.name / DATABASE)
        _copy_matrix(project.matrix, copy.matrix, without)
        _copy_models(project.models, copy.models)
        for name in _SMALL_FILES:
            if (project.state / name).exists() and project.state / name not in without:
                (copy.state / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(project.state / name, copy.state / name)
        # 2. The manifest, unless the writer has since trimmed rows that those stores need.
        manifest = read_manifest(project.log)
        if not (
            manifest.checkpoint == before.manifest.checkpoint
            and _can_redo(copy.join_state, manifest, JOIN_REDO)
            and _can_redo(copy.catalogue, manifest, CATALOGUE_REDO)
        ):
            return False
        for table in manifest.tables.values():
            for segment in table.segments:
                if project.log / segment.file not in without:
                    os.link(project.log / segment.file, copy.log / segment.file)
        if (
            manifest.checkpoint
            and (checkpoint := project.log / manifest.checkpoint.folder) not in without
        ):
            notes = shutil.ignore_patterns(".*")
            shutil.copytree(
                checkpoint, copy.log / checkpoint.name, copy_function=os.link, ignore=notes
            )
        write_manifest(copy.log, manifest)
        (copy.log / READERS_LOCK).touch()
        # 3. The texts, which must not be behind it.
        if (project.catalogue / TEXTS).exists() and project.catalogue not in without:
            clone_database(project.catalogue / TEXTS, copy.catalogue / TEXTS)
    return True


def _can_redo(store: Path, manifest: Manifest, name: str) -> bool:
    if not store.exists():
        return True
    return manifest.replay_start(name) <= position_of(open_read_only(store / DATABASE)).get(name, 0)


def _copy_matrix(source: Path, target: Path, without: Collection[Path]) -> None:
    """Without their list, which the next writer makes."""
    target.mkdir()
    for saved in stored_snapshots(source):
        with suppress(FileNotFoundError):  # just thinned out, which the newest never is
            if saved.path not in without:
                os.link(saved.path, target / saved.path.name)


def _copy_models(source: Path, target: Path) -> None:
    if source.exists():
        with exclusive(source / "lock"):
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("lock", ".*"))
