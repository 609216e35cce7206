"""A writer's table in shared memory: publishing it, and freeing those that nobody needs.

A table outlives a writer that dies, since it has counts that RocksDB lacks. A link beside it leads
to its store, so that any writer can tell when that store has moved on or is gone.
"""

import fcntl
import mmap
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from clickloom_featurestore.storage.atomic_files import reserve_space
from clickloom_featurestore.storage.huge_pages import map_new
from clickloom_featurestore.storage.locks import is_locked
from clickloom_featurestore.storage.signals import (
    CHANGES,
    FLUSHES_MADE,
    SIGNALS,
    SIGNALS_BYTES,
    TOKEN,
    is_table_of,
    published_table,
    table_path,
)
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array

_OWNER = ".owner"


def _delete(table: Path) -> None:
    table.unlink(missing_ok=True)
    table.with_suffix(_OWNER).unlink(missing_ok=True)


def _free(table: Path) -> None:
    """Deleting it alone would not free its memory while an idle reader has it mapped."""
    with suppress(OSError, ValueError, AttributeError), table.open("r+b") as file:
        mmap.mmap(file.fileno(), 0).madvise(mmap.MADV_REMOVE)  # on Linux alone
    _delete(table)


def _free_abandoned_tables(shared: Path) -> None:
    for table in shared.glob("clickloom-*.table"):
        with suppress(OSError):  # another user's, or freed by another writer just now
            signals = table.with_suffix(_OWNER).readlink()
            if is_locked(table) or published_table(shared, signals) == table:
                continue
            # A store that has been moved, or is in another container, may still have readers.
            _free(table) if is_table_of(signals, table) else _delete(table)


class SharedMemory:
    def __init__(self, folder: Path, shared: Path) -> None:
        self._shared, self._signals_path = shared, (folder / SIGNALS).absolute()
        self._signals_file = self._signals_path.open("a+b")
        reserve_space(self._signals_file.fileno(), SIGNALS_BYTES)
        self._signals = np.memmap(self._signals_path, np.int64, "r+")
        self._table: tuple[Path, int] | None = None  # and its locked descriptor

    def publish(self, size: int, flushes: int) -> Array:
        """A new table, with all its space reserved. RocksDB must hold every commit."""
        self.withdraw()
        _free_abandoned_tables(self._shared)
        token = secrets.randbits(62) + 1
        try:
            memory = self._create(table_path(self._shared, self._signals_path, token), size)
        except OSError as error:
            raise ClickloomError(
                f"Cannot reserve {size >> 20} MiB in {self._shared}: {error.strerror}. Lower "
                "counters.memory or join.memory, give the container more (docker run --shm-size), "
                "or set counters.shared_folder. A project whose writer was killed keeps its "
                "clickloom-*.table files there until its next writer starts."
            ) from error
        fcntl.flock(self._signals_file, fcntl.LOCK_EX)
        self._signals[FLUSHES_MADE], self._signals[TOKEN] = flushes, token
        self.announce(flushes)
        return memory

    def announce(self, flushes: int) -> None:
        self._signals[FLUSHES_MADE] = flushes
        self._signals[CHANGES] += 1

    def close(self, *, keep_table: bool) -> None:
        if self._table:
            if not keep_table:
                self.withdraw()
            fcntl.flock(self._table[1], fcntl.LOCK_UN)  # or it would last as long as the mapping
            os.close(self._table[1])
        self._signals_file.close()

    def withdraw(self) -> None:
        """Readers turn to RocksDB. One that was reading the table sees that, and reads again."""
        table = published_table(self._shared, self._signals_path)
        self._signals[TOKEN] = 0
        self._signals[CHANGES] += 1
        if table := self._table[0] if self._table else table:
            _free(table)

    def _create(self, path: Path, size: int) -> Array:
        # Locked before it gets its name, or another writer could take it for abandoned.
        descriptor, draft = tempfile.mkstemp(prefix=".clickloom-", dir=path.parent)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.fchmod(descriptor, 0o640)
        path.with_suffix(_OWNER).symlink_to(self._signals_path)
        Path(draft).rename(path)
        self._table = path, descriptor
        return map_new(descriptor, size)
