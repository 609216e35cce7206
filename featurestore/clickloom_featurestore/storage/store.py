"""The writer's cells: a table in memory that works as a buffer pool for RocksDB."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from clickloom_featurestore.storage import hash_table
from clickloom_featurestore.storage.disk import Disk
from clickloom_featurestore.storage.hash_table import (
    CELL,
    COLD,
    DIRTY,
    FILL_LIMIT,
    FOLDING,
    SHARD_CELLS,
    Table,
)
from clickloom_featurestore.storage.shared_table import SharedMemory
from clickloom_featurestore.storage.signals import is_behind
from clickloom_featurestore.storage.sorted_file import Write, write_aside, write_here
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array

MIN_TABLE_BYTES = 1 << 18
# A restart replays the log from the last fold. These two bound that work.
_FOLD_AFTER_SECONDS = 300
_FOLD_AFTER_RESERVATIONS = 100_000_000
_MANY_KEYS = 1 << 18  # a fold of fewer is not worth starting a process
_KEPT_CELLS = SHARD_CELLS // 2  # of a shard, through an eviction
# Shards reach this mark at different moments, which spreads an eviction over many small batches.
_MARGIN_CELLS = 64
_HIGH_MARK = FILL_LIMIT - _MARGIN_CELLS
_NO_KEYS = np.zeros(0, np.uint64)


def _private_memory(size: int) -> Array:
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64  # so that no cell straddles two cache lines
    return memory[start : start + size]


class CellStore:
    """The owner calls `reserve`, changes the cells it is given, then advances `position`.

    Folds start only inside `reserve`, `fold_if_due` and `close`, and store `position` with the
    cells. So whenever those are called, the cells must reflect the log up to `position` exactly.

    `shared` is where `publish` puts a table for other processes. `most_cells`, if the caller knows
    that it will need no more, spares it a table of the full size, unless there is the log to replay
    up to `log_end`. A `scratch` store folds only when it runs out of room.
    """

    def __init__(
        self,
        folder: Path,
        memory_bytes: int,
        *,
        shared: Path | None = None,
        most_cells: int | None = None,
        log_end: Mapping[str, int] | None = None,
        scratch: bool = False,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.disk = Disk(folder, memory_bytes)
        behind = is_behind(self.disk.position, log_end or {})
        needed = memory_bytes if most_cells is None or behind else 4 * most_cells * CELL.itemsize
        self._size = max(min(memory_bytes, needed), MIN_TABLE_BYTES)
        self._shared = SharedMemory(folder, shared) if shared else None
        self.table = Table.over(_private_memory(self._size))
        self.position = dict(self.disk.position)
        self.has_slack = False  # the owner keeps up, so a fold may take its time
        self._scratch = scratch
        self._folder_thread = ThreadPoolExecutor(1, "fold")
        self._fold: Future[None] | None = None
        self._marks = np.full(len(self.table.used), _HIGH_MARK)
        self._turns = np.zeros(len(self.table.used), np.int64)  # each shard's evictions
        self._taken = np.empty(FILL_LIMIT * len(self.table.used), CELL)  # resident as it is used
        self._fold_time = time.monotonic()
        self._dirty_keys = self._reservations = 0
        self.lookups = self.cold_reads = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """After a failure the cells may be ahead of the log, so they are not folded."""
        try:
            if failure is None and not self._scratch:
                self.fold()
                if self._shared:
                    self._shared.withdraw()
        finally:
            self.close()

    def close(self) -> None:
        """Without a fold. Readers keep a table that has what RocksDB lacks, as after a kill."""
        self._folder_thread.shutdown()
        try:
            self.disk.close()
        finally:
            if self._shared:
                self._shared.close(keep_table=self.position != self.disk.position)

    @property
    def folded_position(self) -> dict[str, int]:
        return self.disk.position

    @property
    def evictions(self) -> int:
        return int(self._turns.max())

    @property
    def _is_crowded(self) -> bool:
        return self._dirty_keys > len(self.table.cells) // 4

    def publish(self) -> None:
        """Move to an empty table that readers can map. Call it once the log has been replayed.

        Until then a dead writer's table serves them, and only then is its memory needed.
        """
        if self._shared:
            self.fold()
            self.table = Table.over(self._shared.publish(self._size, self.disk.folds))

    def reserve(self, keys: Array, slots: Array) -> Array:
        """The index in `table.cells` for each key and slot, valid until the next call.

        Key 0 gets a negative index.
        """
        self.fold_if_due()
        self._reservations += len(keys)
        self.lookups += len(keys)
        is_small = len(keys) < len(self._marks) * _MARGIN_CELLS and not self._scratch
        if is_small and len(high := np.flatnonzero(self.table.used > self._marks)):
            self._evict(high, _KEPT_CELLS)
        for attempt in range(4):
            rows = self._try_reserve(keys, slots)
            if rows is not None:
                return rows
            # Each attempt gives up more: idle keys, then those of a fold, then every key.
            if attempt > 1 or (attempt == 1 and self._fold is None):
                self._start_fold()
            if attempt > 0 or self._is_crowded:
                self._finish_fold()
            self._evict(np.arange(len(self._turns)), _KEPT_CELLS if attempt < 2 else 0)
        raise ClickloomError(
            f"A table of {self.table.cells.nbytes >> 10} KiB cannot hold one batch. "
            "Raise counters.memory and join.memory."
        )

    def fold(self) -> None:
        self._start_fold()
        self._finish_fold()

    def between_folds(self, task: Callable[[], Array | None]) -> Array | None:
        """Run a task that changes `disk`. Any thread may call this."""
        return self._folder_thread.submit(task).result()

    def fold_if_due(self) -> None:
        if self._fold is not None and self._fold.done():
            self._finish_fold()
        due = (
            self._is_crowded
            or self._reservations > _FOLD_AFTER_RESERVATIONS
            or time.monotonic() > self._fold_time + _FOLD_AFTER_SECONDS
        )
        if due and self._fold is None and not self._scratch:
            aside = partial(write_aside, gives_way=self.has_slack)
            self._start_fold(aside if self._dirty_keys > _MANY_KEYS else write_here)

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

    def _start_fold(self, write: Write = write_here) -> None:
        self._finish_fold()
        self._fold_time, self._reservations = time.monotonic(), 0
        if self._dirty_keys or self.position != self.disk.position:
            dirty = self._taken[: hash_table.take_dirty(self.table.cells, self._taken)]
            self._dirty_keys = 0
            self._fold = self._folder_thread.submit(
                self.disk.write, dirty, dict(self.position), write
            )

    def _finish_fold(self) -> None:
        if self._fold is not None:
            self._fold.result()
            self._fold, self._marks[:] = None, _HIGH_MARK
            if self._shared:
                self._shared.announce(self.disk.folds)

    def _evict(self, shards: Array, limit: int) -> None:
        self._turns[shards] += 1
        kept, blank = np.empty(SHARD_CELLS, CELL), np.zeros(1, CELL)
        pinned = DIRTY | (FOLDING if self._fold else 0)
        hash_table.evict(self.table, shards, pinned, limit, self._turns, kept, blank)
        # One that is full of pinned keys is not tried again at once.
        self._marks[shards] = np.maximum(self.table.used[shards] + _MARGIN_CELLS, _HIGH_MARK)
