"""The writer's entries: a table in memory that works as a buffer pool for RocksDB."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Self

import numpy as np

from clickloom_featurestore.storage import hash_table
from clickloom_featurestore.storage.disk import Disk
from clickloom_featurestore.storage.hash_table import (
    COLD,
    DIRTY,
    ENTRY,
    FILL_LIMIT,
    FLUSHING,
    SHARD_ENTRIES,
    Table,
)
from clickloom_featurestore.storage.shared_table import SharedMemory
from clickloom_featurestore.storage.signals import is_behind
from clickloom_featurestore.storage.sorted_file import Write, write_aside, write_here
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array

MIN_TABLE_BYTES = 1 << 18
# A restart replays the log from the last flush. These two bound that work.
_FLUSH_AFTER_SECONDS = 300
_FLUSH_AFTER_RESERVATIONS = 100_000_000
_MANY_KEYS = 1 << 18  # a flush of fewer is not worth starting a process
_KEPT_ENTRIES = SHARD_ENTRIES // 2  # of a shard, through an eviction
# Shards reach this mark at different moments, which spreads an eviction over many small batches.
_MARGIN_ENTRIES = 64
_HIGH_MARK = FILL_LIMIT - _MARGIN_ENTRIES
_NO_KEYS = np.zeros(0, np.uint64)


def _private_memory(size: int) -> Array:
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64  # so that no entry straddles two cache lines
    return memory[start : start + size]


class EntryStore:
    """The owner calls `reserve`, changes the entries it is given, then calls `advance`.

    A flush starts only inside `reserve`, `flush_if_due` and `flush`, and stores `position` with the
    entries. So whenever those are called, the entries must reflect the log exactly up to there.

    `shared` is where `publish` puts a table for other processes. A caller that knows it needs no
    more than `most_entries` gets a smaller table, unless the log up to `log_end` must be replayed.
    A `scratch` store flushes only when it runs out of room.
    """

    def __init__(
        self,
        folder: Path,
        memory_bytes: int,
        *,
        shared: Path | None = None,
        most_entries: int | None = None,
        log_end: Mapping[str, int] | None = None,
        scratch: bool = False,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.disk = Disk(folder, memory_bytes)
        behind = is_behind(self.disk.position, log_end or {})
        needed = (
            memory_bytes if most_entries is None or behind else 4 * most_entries * ENTRY.itemsize
        )
        self._size = max(min(memory_bytes, needed), MIN_TABLE_BYTES)
        self._shared = SharedMemory(folder, shared) if shared else None
        self.table = Table.over(_private_memory(self._size))
        self._position = dict(self.disk.position)
        self.position: Mapping[str, int] = MappingProxyType(self._position)
        self.has_slack = False  # the owner keeps up, so a flush may take its time
        self._scratch = scratch
        self._flush_thread = ThreadPoolExecutor(1, "flush")
        self._flush: Future[None] | None = None
        self._marks = np.full(len(self.table.used), _HIGH_MARK)
        self._turns = np.zeros(len(self.table.used), np.int64)  # each shard's evictions
        self._taken = np.empty(FILL_LIMIT * len(self.table.used), ENTRY)  # resident as it is used
        self._flush_time = time.monotonic()
        self._dirty_keys = self._reservations = 0
        self.lookups = self.cold_reads = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """After a failure the entries may be ahead of the log, so they are not flushed."""
        try:
            if failure is None and not self._scratch:
                self.flush()
                if self._shared:
                    self._shared.withdraw()
        finally:
            self.close()

    def close(self) -> None:
        """Without a flush. Readers keep a table that has what RocksDB lacks, as after a kill."""
        self._flush_thread.shutdown()
        try:
            self.disk.close()
        finally:
            if self._shared:
                self._shared.close(keep_table=self.position != self.disk.position)

    @property
    def flushed_position(self) -> dict[str, int]:
        return self.disk.position

    @property
    def evictions(self) -> int:
        return int(self._turns.max())

    @property
    def _is_crowded(self) -> bool:
        return self._dirty_keys > len(self.table.entries) // 4

    def advance(self, position: Mapping[str, int]) -> None:
        """Record how far the entries now reflect the log. Nothing else changes `position`."""
        self._position.update(position)

    def publish(self) -> None:
        """Move to an empty table that readers can map. Call it once the log has been replayed.

        Until then a dead writer's table serves them, and only then is its memory needed.
        """
        if self._shared:
            self.flush()
            self.table = Table.over(self._shared.publish(self._size, self.disk.flushes))

    def reserve(self, keys: Array, slots: Array) -> Array:
        """The index in `table.entries` for each key and slot, valid until the next call.

        Key 0 gets a negative index.
        """
        self.flush_if_due()
        self._reservations += len(keys)
        self.lookups += len(keys)
        is_small = len(keys) < len(self._marks) * _MARGIN_ENTRIES and not self._scratch
        if is_small and len(high := np.flatnonzero(self.table.used > self._marks)):
            self._evict(high, _KEPT_ENTRIES)
        for attempt in range(4):
            rows = self._try_reserve(keys, slots)
            if rows is not None:
                return rows
            # Each attempt gives up more: idle keys, then those of a flush, then every key.
            if attempt > 1 or (attempt == 1 and self._flush is None):
                self._start_flush()
            if attempt > 0 or self._is_crowded:
                self._finish_flush()
            self._evict(np.arange(len(self._turns)), _KEPT_ENTRIES if attempt < 2 else 0)
        raise ClickloomError(
            f"A table of {self.table.entries.nbytes >> 10} KiB cannot hold one batch. "
            "Raise counters.memory and join.memory."
        )

    def flush(self) -> None:
        self._start_flush()
        self._finish_flush()

    def between_flushes(self, task: Callable[[], Array | None]) -> Array | None:
        """Run a task that changes `disk`. Any thread may call this."""
        return self._flush_thread.submit(task).result()

    def flush_if_due(self) -> None:
        if self._flush is not None and self._flush.done():
            self._finish_flush()
        due = (
            self._is_crowded
            or self._reservations > _FLUSH_AFTER_RESERVATIONS
            or time.monotonic() > self._flush_time + _FLUSH_AFTER_SECONDS
        )
        if due and self._flush is None and not self._scratch:
            self.flush_in_background()

    def flush_in_background(self, cores: int = 1) -> None:
        if processes := min(self._dirty_keys // (_MANY_KEYS + 1), cores):
            self._start_flush(partial(write_aside, gives_way=self.has_slack), processes)
        else:
            self._start_flush()

    def _try_reserve(self, keys: Array, slots: Array) -> Array | None:
        stored = _NO_KEYS if self.disk.is_empty else self.disk.filter
        rows = self._locate(stored, keys, slots)
        if rows is None or self.disk.is_empty:
            return rows
        cold = np.flatnonzero(rows == COLD)
        if len(cold):
            wanted = np.sort(keys[cold])
            wanted = wanted[np.concatenate(([True], wanted[1:] != wanted[:-1]))]
            self.cold_reads += len(wanted)
            if not hash_table.load(self.table, self.disk.fetch(wanted)):
                return None
            if (loaded := self._locate(_NO_KEYS, keys[cold], slots[cold])) is None:
                return None
            rows[cold] = loaded
        return rows

    def _locate(self, stored: Array, keys: Array, slots: Array) -> Array | None:
        rows = np.empty(len(keys), np.int64)
        dirtied, had_room = hash_table.reserve(self.table, stored, keys, slots, rows)
        self._dirty_keys += dirtied
        return rows if had_room else None

    def _start_flush(self, write: Write = write_here, files: int = 1) -> None:
        self._finish_flush()
        self._flush_time, self._reservations = time.monotonic(), 0
        if self._dirty_keys or self.position != self.disk.position:
            dirty = self._taken[: hash_table.take_dirty(self.table.entries, self._taken)]
            self._dirty_keys = 0
            self._flush = self._flush_thread.submit(
                self.disk.write, dirty, dict(self.position), write, files
            )

    def _finish_flush(self) -> None:
        if self._flush is not None:
            self._flush.result()
            self._flush, self._marks[:] = None, _HIGH_MARK
            if self._shared:
                self._shared.announce(self.disk.flushes)

    def _evict(self, shards: Array, limit: int) -> None:
        """Drop the least used flushed keys, until each of these shards has `limit` entries."""
        self._turns[shards] += 1
        kept, blank = np.empty(SHARD_ENTRIES, ENTRY), np.zeros(1, ENTRY)
        pinned = DIRTY | (FLUSHING if self._flush else 0)
        hash_table.evict(self.table, shards, pinned, limit, self._turns, kept, blank)
        # Unflushed keys can keep a shard full. It must then grow before its next eviction.
        self._marks[shards] = np.maximum(self.table.used[shards] + _MARGIN_ENTRIES, _HIGH_MARK)
