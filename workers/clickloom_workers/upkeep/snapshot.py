"""A private, consistent copy of the state, made of links, while a writer may be running.

It is what a kill would have left: every store at or behind the manifest, with the rows that bring
it up to date.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clickloom_featurestore.catalogue.texts import TEXTS
from clickloom_featurestore.cells.disk import DATABASE, stored_position
from clickloom_featurestore.locks import exclusive
from clickloom_featurestore.log.manifest import Manifest, read_manifest, write_manifest
from clickloom_featurestore.log.reader import READERS_LOCK, open_log
from clickloom_featurestore.log.tables import CATALOGUE_REDO, LEDGER_REDO
from clickloom_featurestore.matrix_snapshots import list_snapshots
from clickloom_featurestore.project import Project
from clickloom_featurestore.rocks_clone import clone_database, open_read_only
from clickloom_featurestore.swap import finish_swap
from clickloom_models.errors import ClickloomError
from clickloom_workers.pipeline import open_pipeline

_ATTEMPTS = 50
_SMALL_FILES = ("replayed.json", "labels.json", "training/health.json")


@contextmanager
def snapshot(project: Project) -> Iterator[Project]:
    """One at a time: another waits its turn. The copy lasts as long as the block."""
    finish_swap(project.state)
    if not read_manifest(project.log).tables:
        raise ClickloomError(f"{project.state} holds no events yet. Check the project folder.")
    with exclusive(project.state / "snapshot.lock"), project.scratch() as scratch:
        copy = Project(scratch, project.settings)
        for _ in range(_ATTEMPTS):
            shutil.rmtree(copy.state, ignore_errors=True)
            if _try_copy(project, copy):
                break
        else:
            raise ClickloomError(
                f"The stores in {project.state} do not match its log. "
                "Restore the state folder from a backup."
            )
        yield copy


def recover(project: Project) -> None:
    """Bring every store up to the log, as a starting writer does, so that readers can use it."""
    with open_pipeline(project, sum(t.stop for t in project.manifest().tables.values())):
        pass


def _try_copy(project: Project, copy: Project) -> bool:
    copy.log.mkdir(parents=True)
    with open_log(project.log) as before:
        # 1. What must not be ahead of the manifest.
        for store in (project.ledger, project.catalogue, project.counters):
            if (store / DATABASE).exists():
                clone_database(store / DATABASE, copy.state / store.name / DATABASE)
        _copy_matrix(project.matrix, copy.matrix)
        _copy_models(project.models, copy.models)
        for name in _SMALL_FILES:
            if (project.state / name).exists():
                (copy.state / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(project.state / name, copy.state / name)
        # 2. The manifest, unless the writer has since trimmed rows that those stores need.
        manifest = read_manifest(project.log)
        if not (
            manifest.base == before.manifest.base
            and _can_redo(copy.ledger, manifest, LEDGER_REDO)
            and _can_redo(copy.catalogue, manifest, CATALOGUE_REDO)
        ):
            return False
        for table in manifest.tables.values():
            for segment in table.segments:
                os.link(project.log / segment.file, copy.log / segment.file)
        if manifest.base:
            base = manifest.base.folder
            shutil.copytree(project.log / base, copy.log / base, copy_function=os.link)
        write_manifest(copy.log, manifest)
        (copy.log / READERS_LOCK).touch()
        # 3. The texts, which must not be behind it.
        if (project.catalogue / TEXTS).exists():
            clone_database(project.catalogue / TEXTS, copy.catalogue / TEXTS)
    return True


def _can_redo(store: Path, manifest: Manifest, name: str) -> bool:
    table = manifest.table(name)
    position = stored_position(open_read_only(store / DATABASE)) if store.exists() else {}
    return (table.segments[0].first if table.segments else table.stop) <= position.get(name, 0)


def _copy_matrix(source: Path, target: Path) -> None:
    target.mkdir()
    for saved in list_snapshots(source):
        with suppress(FileNotFoundError):  # just thinned out, which the newest never is
            os.link(saved.path, target / saved.path.name)


def _copy_models(source: Path, target: Path) -> None:
    if source.exists():
        with exclusive(source / "lock"):
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("lock", ".*"))
