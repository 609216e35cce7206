"""Cells as another process sees them: the writer's table if there is one, then RocksDB."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickloom_featurestore.cells.disk import DATABASE, FILTER
from clickloom_featurestore.cells.huge_pages import map_to_read
from clickloom_featurestore.cells.read_cache import ReadCache
from clickloom_featurestore.cells.sharing import CHANGES, SIGNALS, TOKEN, table_path
from clickloom_featurestore.cells.table import BUSY, CELL, Table, gather
from clickloom_featurestore.locks import is_locked
from clickloom_featurestore.rocks import Secondary
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array

_PATIENCE_SECONDS = 1.0  # with a live writer that was interrupted while it held a shard
_CHECK_EVERY_SECONDS = 1.0
_NOTHING = np.frombuffer(b"", np.uint8)


class _Mapping(NamedTuple):
    token: int
    changes: int
    table: Table
    stored: Array


def _map(path: Path) -> Array:
    return np.asarray(np.memmap(path, np.uint8, "r"))


class CellReader:
    """Safe across threads and forks, and across the writer stopping, dying and starting."""

    def __init__(self, folder: Path, shared: Path) -> None:
        self._folder, self._shared = folder, shared
        self._database = Secondary(folder / DATABASE)
        self._caches: dict[int, ReadCache] = {}
        self._signals: memoryview | None = None
        self._mapping = _Mapping(0, 0, Table.over(_NOTHING), _NOTHING.view(np.uint64))
        self._inode, self._checked_at = 0, time.monotonic()
        self._open_signals()

    def read(self, keys: Array, width: int, kind: np.dtype = CELL) -> tuple[Array, Array]:
        """Key `i` has `counts[i]` cells, from `cells[i * width]`. Returns cells and counts."""
        memory = np.empty(len(keys) * width * CELL.itemsize, np.uint8)
        cells, counts = np.frombuffer(memory, CELL), np.empty(len(keys), np.int64)
        if (now := time.monotonic()) >= self._checked_at + _CHECK_EVERY_SECONDS:
            self._require_same_state()
            self._checked_at = now
        deadline = now + _PATIENCE_SECONDS
        while True:
            _, _, table, stored = self._current()
            unsettled = gather(table.cells, table.versions, stored, keys, cells, counts)
            if len(self._current().stored) != len(stored):
                continue  # the filter has grown, and the old one lacks the last fold
            if not unsettled:
                break
            if counts.min() != BUSY or time.monotonic() > deadline or not self._writer_is_alive():
                # Read after the table was: an evicted key is in this fold or an earlier one.
                self._cache().settle(keys, cells, counts, self._current().changes)
                break
            time.sleep(0.0002)
        return np.frombuffer(memory, kind), counts  # much quicker than `view`

    def _cache(self) -> ReadCache:
        """A forked child makes its own: its parent's may have been locked."""
        process = os.getpid()
        return self._caches.get(process) or self._caches.setdefault(
            process, ReadCache(self._database)
        )

    def _writer_is_alive(self) -> bool:
        return is_locked(self._folder / SIGNALS)

    def _open_signals(self) -> memoryview | None:
        """None until a writer has run here."""
        path = self._folder / SIGNALS
        with suppress(FileNotFoundError):
            if (status := path.stat()).st_size:
                self._inode, self._signals = status.st_ino, _map(path).view(np.int64).data
        return self._signals

    def _require_same_state(self) -> None:
        """Once the folder is moved away or deleted, no writer signals through the old file."""
        with suppress(FileNotFoundError):  # as it is for a moment in a swap
            if self._inode and (self._folder / SIGNALS).stat().st_ino != self._inode:
                raise ClickloomError(
                    f"The state in {self._folder.parent} has been rebuilt or replaced since this "
                    "process opened it. Restart it."
                )

    def _current(self) -> _Mapping:
        mapping = self._mapping
        if (signals := self._signals or self._open_signals()) is None:
            return mapping
        token, changes = signals[TOKEN], signals[CHANGES]
        if token != mapping.token or changes != mapping.changes:
            table = mapping.table if token == mapping.token else self._open_table(token)
            stored = _map(self._folder / FILTER).view(np.uint64)
            mapping = self._mapping = _Mapping(token, changes, table, stored)
        return mapping

    def _open_table(self, token: int) -> Table:
        path = table_path(self._shared, self._folder / SIGNALS, token)
        try:
            return Table.over(map_to_read(path) if token else _NOTHING)
        except OSError as error:
            assert self._signals is not None
            if self._writer_is_alive() and self._signals[TOKEN] == token:
                raise ClickloomError(
                    f"A writer is running, but its table {path} cannot be read here: "
                    f"{error.strerror}. Run as its user or group, and share that folder between "
                    "the containers (counters.shared_folder)."
                ) from error
            return Table.over(_NOTHING)
