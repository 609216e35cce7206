"""Which snapshots of the matrix there are, and whether each is whole.

`snapshots.json` lists them, so that one that has gone is missed. State format 1 has no such list,
and no checksums. Reading this loads no numerical library.
"""

import shutil
import threading
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from clickloom_featurestore.embedding.header import ALIGNMENT, read_header
from clickloom_featurestore.storage.atomic_files import read_record, replacing, write_record
from clickloom_featurestore.storage.checksums import append_trailer, file_version, map_checked
from clickloom_featurestore.storage.damage import REBUILD, DamageError, noted

FORMAT = 1
INDEX = "snapshots.json"
_INDEX_LOCK = threading.Lock()  # in a cluster, training and retention are on different threads


class _Index(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    times_us: tuple[int, ...]


class Snapshot(NamedTuple):
    trained_until_us: int
    path: Path

    @classmethod
    def at(cls, folder: Path, trained_until_us: int) -> Snapshot:
        return cls(trained_until_us, folder / f"{trained_until_us:020}.snapshot")

    def check(self, content: bool = True) -> None:
        """Raises `FileNotFoundError` if the writer has just deleted it."""
        try:
            version = file_version(self.path.stat())
        except FileNotFoundError:
            if self.trained_until_us in (_listed(self.path.parent) or ()):
                raise DamageError(self.path, "it is missing", REBUILD) from None
            raise
        if not (self.path.parent / INDEX).exists():
            with self.path.open("rb") as file:
                read_header(file)
        elif content:
            _check_once(self.path, version)


@lru_cache(maxsize=64)
def _check_once(path: Path, version: tuple[int, ...]) -> None:
    try:
        map_checked(path)
    except DamageError as error:
        raise noted(path, error.cause, REBUILD) from None


def _listed(folder: Path) -> tuple[int, ...] | None:
    index = read_record(folder / INDEX, _Index, FORMAT, REBUILD)
    return index.times_us if index else None


def stored_snapshots(folder: Path) -> list[Snapshot]:
    """Those that have a file, whatever the list says. Oldest first."""
    paths = (path for path in folder.glob("*.snapshot") if path.stem.isdecimal())
    return sorted(Snapshot(int(path.stem), path) for path in paths)


def list_snapshots(folder: Path) -> list[Snapshot]:
    """Oldest first."""
    listed = (Snapshot.at(folder, time_us) for time_us in _listed(folder) or ())
    return sorted({*listed, *stored_snapshots(folder)})


def update_index(folder: Path, *, dropped: Collection[Snapshot] = ()) -> None:
    """List the stored snapshots, giving each a checksum if it has none, and delete the dropped."""
    with _INDEX_LOCK:
        _update_index(folder, dropped)


def _update_index(folder: Path, dropped: Collection[Snapshot]) -> None:
    kept = [each for each in list_snapshots(folder) if each not in dropped]
    for snapshot in kept if _listed(folder) is None else ():
        snapshot.check()
        if snapshot.path.stat().st_size % ALIGNMENT == 0:  # a checksum would end it elsewhere
            with replacing(snapshot.path) as draft:
                append_trailer(shutil.copyfile(snapshot.path, draft))
    write_record(folder / INDEX, _Index(times_us=tuple(each.trained_until_us for each in kept)))
    for snapshot in dropped:
        with suppress(FileNotFoundError):
            snapshot.path.unlink()
