"""Entries as another process sees them: the writer's table if there is one, then RocksDB."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickloom_featurestore.storage.hash_table import BUSY, ENTRY, Table, gather
from clickloom_featurestore.storage.huge_pages import map_to_read
from clickloom_featurestore.storage.key_filter import read_filter
from clickloom_featurestore.storage.locks import is_locked
from clickloom_featurestore.storage.read_cache import ReadCache
from clickloom_featurestore.storage.rocks import DATABASE, Secondary, open_read_only
from clickloom_featurestore.storage.signals import (
    CHANGES,
    FILTER,
    SIGNALS,
    TOKEN,
    Signals,
    UnrecoveredError,
    is_behind,
    read_signals,
    table_path,
)
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array

_PATIENCE_SECONDS = 1.0  # with a live writer that was interrupted while it held a shard
_CHECK_EVERY_SECONDS = 1.0
_NO_TABLE = Table.over(np.frombuffer(b"", np.uint8))
_NO_KEY, _ANY_KEY = np.frombuffer(b"", np.uint64), np.frombuffer(b"\xff" * 8, np.uint64)
_log = logging.getLogger(__name__)


class _Mapping(NamedTuple):
    seen: tuple[int, int] | None  # the token and the count of changes that it was made for
    signals: Signals
    table: Table
    stored: Array  # the filter of RocksDB's keys


class EntryReader:
    """Safe across threads and forks, and across the writer stopping, dying and starting.

    `log_end` gives the position that the store has once it holds every commit.
    """

    def __init__(
        self, folder: Path, shared: Path, log_end: Callable[[], Mapping[str, int]] = dict
    ) -> None:
        self._folder, self._shared, self._log_end = folder, shared, log_end
        self._database = Secondary(folder / DATABASE)
        self._caches: dict[int, ReadCache] = {}
        self._words: memoryview | None = None
        self._mapping = _Mapping(None, Signals(), _NO_TABLE, _NO_KEY)
        self._inode = self._reported_token = 0
        self._check_at = 0.0
        self._map_signals()

    def read(self, keys: Array, width: int, kind: np.dtype = ENTRY) -> tuple[Array, Array]:
        """Key `i` has `counts[i]` entries, from `entries[i * width]`. Returns both arrays."""
        memory = np.empty(len(keys) * width * ENTRY.itemsize, np.uint8)
        entries, counts = np.frombuffer(memory, ENTRY), np.empty(len(keys), np.int64)
        if (now := time.monotonic()) >= self._check_at:
            self._check()
            self._check_at = now + _CHECK_EVERY_SECONDS
        while True:
            seen, signals, table, stored = self._current()
            lowest = gather(table.entries, table.versions, stored, keys, entries, counts)
            if self._signalled() != seen:
                continue  # the table may have been freed, or have lost keys that the filter lacks
            if lowest >= 0:
                break
            if lowest != BUSY:
                self._cache().settle(keys, entries, counts, signals)
                break
            self._wait_for_shard(now + _PATIENCE_SECONDS, seen)
        return np.frombuffer(memory, kind), counts  # much quicker than `view`

    def _wait_for_shard(self, deadline: float, seen: tuple[int, int] | None) -> None:
        """RocksDB has only older values for its keys."""
        if time.monotonic() > deadline:
            raise ClickloomError(f"The writer of {self._folder} is paused in mid-write. Try again.")
        if not self._writer_is_alive() and self._signalled() == seen:
            raise UnrecoveredError(self._folder / DATABASE)
        time.sleep(0.0002)

    def _cache(self) -> ReadCache:
        """A forked child makes its own: its parent's may have been locked."""
        process = os.getpid()
        return self._caches.get(process) or self._caches.setdefault(
            process, ReadCache(self._database)
        )

    def _writer_is_alive(self) -> bool:
        return is_locked(self._folder / SIGNALS)

    def _map_signals(self) -> memoryview | None:
        """None until a writer has run here."""
        path = self._folder / SIGNALS
        with suppress(FileNotFoundError):
            if (status := path.stat()).st_size >= 16:
                self._inode, self._words = status.st_ino, np.memmap(path, np.int64, "r", 0, 2).data
        return self._words

    def _signalled(self) -> tuple[int, int]:
        words = self._words or self._map_signals()
        return (words[TOKEN], words[CHANGES]) if words else (0, 0)

    def _check(self) -> None:
        """For what no signal tells: a replaced state, and a writer's death."""
        with suppress(FileNotFoundError):  # as it is for a moment in a swap
            if self._inode and (self._folder / SIGNALS).stat().st_ino != self._inode:
                raise ClickloomError(
                    f"The state in {self._folder.parent} has been rebuilt or replaced since this "
                    "process opened it. Open it again, or restart the process."
                )
        token = self._current().signals.token
        if token and token != self._reported_token and not self._writer_is_alive():
            self._reported_token = token
            if self._signalled()[TOKEN] == token:
                _log.warning(
                    "The writer of %s has died. Lookups give the values that it left, which may "
                    "lack its last commit, until a writer starts.",
                    self._folder,
                )

    def _current(self) -> _Mapping:
        while (seen := self._signalled()) != (mapping := self._mapping).seen:
            try:
                self._mapping = self._mapped(seen, mapping)
            except ClickloomError:
                if self._signalled() == seen:  # else a writer has started or stopped meanwhile
                    raise
        return mapping

    def _mapped(self, seen: tuple[int, int], earlier: _Mapping) -> _Mapping:
        token, changes = seen
        is_same = token and token == earlier.signals.token
        table = earlier.table if is_same else self._open_table(token)
        if table is not _NO_TABLE:
            signals = Signals(token, changes, read_signals(self._folder / SIGNALS).flushes)
            has_keys = True
        else:
            signals, has_keys = Signals(0, changes), self._require_every_commit()
        stored = read_filter(self._folder / FILTER)
        if stored is None:
            stored = _ANY_KEY if has_keys else _NO_KEY
        return _Mapping(seen, signals, table, stored)

    def _require_every_commit(self) -> bool:
        """Returns whether there has been any."""
        ends = self._log_end()
        if any(ends.values()) and is_behind(self._database.position(object()), ends):
            open_read_only(self._folder / DATABASE)  # which names a damaged file
            raise UnrecoveredError(self._folder / DATABASE)
        return any(ends.values())

    def _open_table(self, token: int) -> Table:
        if not token:
            return _NO_TABLE
        path = table_path(self._shared, self._folder / SIGNALS, token)
        try:
            return Table.over(map_to_read(path))
        except OSError as error:
            if self._writer_is_alive():
                raise ClickloomError(
                    f"A writer is running, but its table {path} cannot be read here: "
                    f"{error.strerror}. Run as its user or group, and share that folder between "
                    "the containers (counters.shared_folder)."
                ) from error
            return _NO_TABLE
