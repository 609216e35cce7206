"""Copying a RocksDB in a moment, even while another process writes to it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from clickloom_featurestore.storage.rocks import open_read_only
from clickloom_models.errors import ClickloomError

_ATTEMPTS = 200


def clone_database(source: Path, target: Path) -> None:
    """RocksDB never changes a finished table file, so a link serves as its copy."""
    for _ in range(_ATTEMPTS):
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        with suppress(FileNotFoundError):  # the writer has just deleted it
            if _try_clone(source, target):
                return _drop_unfinished(target)
    raise ClickloomError(f"Cannot copy {source}: it is damaged, or never at rest. Try again.")


def _try_clone(source: Path, target: Path) -> bool:
    """A file goes only after the MANIFEST says so. If that stood still, none was missed."""
    name, edits = before = _edits(source)
    (target / "CURRENT").write_text(f"{name}\n")
    (target / name).write_bytes(edits)
    for path in source.glob("*.sst"):
        os.link(path, target / path.name)
    for path in source.glob("*.log"):
        shutil.copyfile(path, target / path.name)
    return _edits(source) == before


def _edits(database: Path) -> tuple[str, bytes]:
    name = (database / "CURRENT").read_text().strip()
    return name, (database / name).read_bytes()


def _drop_unfinished(clone: Path) -> None:
    database = open_read_only(clone)
    live = {file["name"].lstrip("/") for file in database.live_files()}
    del database  # `close` would try to flush
    for path in clone.glob("*.sst"):
        if path.name not in live:
            path.unlink()
