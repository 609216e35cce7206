"""How a writer's table is found by readers in other processes.

A small mapped file in the state folder names the table and counts the folds. The writer locks it
while the table is published, so a reader can tell a slow writer from a dead one.
"""

import fcntl
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from clickloom_featurestore.cells.huge_pages import map_new
from clickloom_featurestore.durable import reserve_space
from clickloom_featurestore.locks import is_locked
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array

SIGNALS = "signals"
TOKEN, CHANGES = 0, 1  # the token is 0 while no table is published


def shared_folder(setting: str) -> Path:
    memory = Path("/dev/shm")
    return Path(setting) if setting else memory if memory.is_dir() else Path(tempfile.gettempdir())


def table_path(shared: Path, signals: Path, token: int) -> Path:
    """The inode keeps a copy of the state folder from finding the original's table."""
    return shared / f"clickloom-{signals.stat().st_ino:x}-{token:x}.table"


def _remove_abandoned_tables(shared: Path) -> None:
    for path in shared.glob("clickloom-*.table"):
        with suppress(OSError):  # another user's, or removed by another writer just now
            if not is_locked(path):
                path.unlink()


class SharedMemory:
    """The writer's table file, with all its space reserved."""

    def __init__(self, folder: Path, shared: Path, size: int) -> None:
        _remove_abandoned_tables(shared)
        self._signals_file = (folder / SIGNALS).open("a+b")
        reserve_space(self._signals_file.fileno(), 16)
        self._signals = np.memmap(folder / SIGNALS, np.int64, "r+")
        self._token = secrets.randbits(62) + 1
        self._path = table_path(shared, folder / SIGNALS, self._token)
        try:
            self._descriptor, self.memory = self._create(size)
        except OSError as error:
            raise ClickloomError(
                f"Cannot reserve {size >> 20} MiB in {shared}: {error.strerror}. Lower "
                "counters.memory or join.memory, give the container more (docker run --shm-size), "
                "or set counters.shared_folder."
            ) from error

    def publish(self) -> None:
        self._signals[TOKEN] = self._token
        self.announce_change()
        fcntl.flock(self._signals_file, fcntl.LOCK_EX)

    def announce_change(self) -> None:
        self._signals[CHANGES] += 1

    def close(self) -> None:
        self._signals[TOKEN] = 0
        self.announce_change()
        self._signals_file.close()
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)

    def _create(self, size: int) -> tuple[int, Array]:
        # Locked before it gets its name, or another writer could take it for abandoned.
        descriptor, draft = tempfile.mkstemp(prefix=".clickloom-", dir=self._path.parent)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.fchmod(descriptor, 0o640)
        Path(draft).rename(self._path)
        try:
            return descriptor, map_new(descriptor, size)
        except OSError:
            self._path.unlink()
            os.close(descriptor)
            raise
