"""The hash table in memory: one writer, any number of readers, a seqlock on each shard.

A key owns one cell for each slot it uses. Probing is linear and ignores the slot, so a key's cells
follow its first, the head, within one run of filled cells. The head carries the key's flags.
"""

from typing import NamedTuple, Self

import numpy as np

from clickloom_featurestore.storage.bloom import may_hold, word_of
from clickloom_models.jit import Array, kernel, load_ordered, prefetch, step, store_ordered

SHARD_BITS = 11
SHARD_CELLS = 1 << SHARD_BITS
FILL_LIMIT = SHARD_CELLS * 3 // 4
ANY_SLOT = 255  # asks for the key's head, to read: nothing is added or marked dirty
ABSENT, COLD, BUSY = -1, -2, -3  # in place of a cell's index, or of a count of cells
HEAD, DIRTY, FOLDING = 1, 2, 4
# The other flags count the folds that a key has changed in. They are stored with it.
_USE, _MOST_USES, _PINNED, _TURNS_A_USE = 8, 31, 32, 8
LOOKAHEAD = 12
_SPINS = 20_000


def cell_dtype(first: tuple[str, str], second: tuple[str, str], tag: tuple[str, str]) -> np.dtype:
    """A 32-byte cell whose owner names its two 8-byte values and one 4-byte value."""
    trailer = [("slot", "u1"), ("flags", "u1"), ("spare", "<u2")]
    return np.dtype([("key", "<u8"), first, second, tag, *trailer], align=True)


CELL = cell_dtype(("first", "<u8"), ("second", "<u8"), ("tag", "<u4"))
_SHARD_BYTES = SHARD_CELLS * CELL.itemsize + 16


class Table(NamedTuple):
    cells: Array
    versions: Array  # for each shard; odd while it is being written
    used: Array  # cells filled in each shard

    @classmethod
    def over(cls, memory: Array) -> Self:
        """Lay a table over bytes that are zero, or that hold one already."""
        shards = len(memory) // _SHARD_BYTES
        cell_bytes = shards * SHARD_CELLS * CELL.itemsize
        counts = memory[cell_bytes : cell_bytes + 16 * shards].view(np.int64)
        return cls(memory[:cell_bytes].view(CELL), counts[:shards], counts[shards:])


@step
def _following(at: int) -> int:
    return (at & ~(SHARD_CELLS - 1)) | ((at + 1) & (SHARD_CELLS - 1))


@step
def toggle_lock(versions: Array, at: int) -> None:
    """The writer calls this before and after it changes cell `at`."""
    store_ordered(versions, at >> SHARD_BITS, versions[at >> SHARD_BITS] + 1)


@step
def find_head(cells: Array, key: np.uint64) -> int:
    """The key's first cell, or the empty one where it would go."""
    at = word_of(cells, key)
    for _ in range(SHARD_CELLS):
        if cells[at].key == key or cells[at].key == 0:
            break
        at = _following(at)
    return at


@step
def copy_key(cells: Array, head: int, key: np.uint64, out: Array, start: int, room: int) -> int:
    """Copy the key's cells to `out[start:]`, and count them."""
    at, count = head, 0
    for _ in range(SHARD_CELLS):
        if cells[at].key == 0 or count == room:
            break
        if cells[at].key == key:
            out[start + count] = cells[at]
            count += 1
        at = _following(at)
    return count


@step
def _insert_key(cells: Array, source: Array, start: int, count: int, flags: int) -> None:
    at = word_of(cells, source[start].key)
    for index in range(count):
        while cells[at].key != 0:
            at = _following(at)
        cells[at] = source[start + index]
        cells[at].flags = flags if index == 0 else 0


@kernel
def reserve(
    table: Table, stored: Array, keys: Array, slots: Array, rows: Array
) -> tuple[int, bool]:
    """Set `rows` to the cell of each key and slot, adding zeroed cells as needed.

    A key that is not here, and that the filter `stored` may hold, gets COLD. Returns the number of
    keys that became dirty, and whether there was room for all.
    """
    cells, versions, used = table
    dirtied = 0
    for index in range(len(keys)):
        ahead = keys[min(index + 2 * LOOKAHEAD, len(keys) - 1)]
        prefetch(cells, word_of(cells, ahead))
        prefetch(cells, word_of(cells, ahead) + 2)
        prefetch(cells, word_of(cells, ahead) + 4)
        prefetch(stored, word_of(stored, ahead))
        key, slot = keys[index], slots[index]
        rows[index] = ABSENT
        if key == 0:
            continue
        head = at = find_head(cells, key)
        if cells[head].key == 0:
            if may_hold(stored, key):
                rows[index] = COLD
                continue
            if slot == ANY_SLOT:
                continue
        elif slot == ANY_SLOT:
            rows[index] = head
            continue
        else:
            while cells[at].key != 0 and (cells[at].key != key or cells[at].slot != slot):
                at = _following(at)
        if cells[at].key == 0:
            if used[at >> SHARD_BITS] >= FILL_LIMIT:
                return dirtied, False
            used[at >> SHARD_BITS] += 1
            toggle_lock(versions, at)
            cells[at].key, cells[at].slot = key, slot
            toggle_lock(versions, at)
        dirtied += not cells[head].flags & DIRTY
        cells[head].flags |= HEAD | DIRTY
        rows[index] = at
    return dirtied, True


@kernel
def load(table: Table, fetched: Array) -> bool:
    """Add whole keys, whose cells lie together in `fetched`, as clean. False if out of room."""
    cells, versions, used = table
    start = 0
    while start < len(fetched):
        stop = start + 1
        while stop < len(fetched) and fetched[stop].key == fetched[start].key:
            stop += 1
        home = word_of(cells, fetched[start].key)
        if used[home >> SHARD_BITS] + stop - start > FILL_LIMIT:
            return False
        used[home >> SHARD_BITS] += stop - start
        toggle_lock(versions, home)
        flags = fetched[start].flags & ~(DIRTY | FOLDING) | HEAD
        _insert_key(cells, fetched, start, stop - start, flags)
        toggle_lock(versions, home)
        start = stop
    return True


@kernel
def take_dirty(cells: Array, out: Array) -> int:
    """Copy every cell of every dirty key to `out`, mark the keys FOLDING, and count the cells."""
    count = 0
    for at in range(len(cells)):
        if cells[at].flags & DIRTY:
            uses = min(cells[at].flags // _USE + 1, _MOST_USES)
            cells[at].flags = uses * _USE | FOLDING | HEAD
            count += copy_key(cells, at, cells[at].key, out, count, ANY_SLOT)
        elif cells[at].flags & FOLDING:
            cells[at].flags &= ~FOLDING
    return count


@step
def _copy_candidates(cells: Array, first: int, pinned: int, out: Array, sizes: Array) -> int:
    """Copy a shard's keys that may stay, and count their cells by rank, pinned ones last."""
    count = 0
    for rank in range(len(sizes)):
        sizes[rank] = 0
    for at in range(first, first + SHARD_CELLS):
        rank = _rank(cells[at].flags, pinned)
        if rank > 1:
            size = copy_key(cells, at, cells[at].key, out, count, ANY_SLOT)
            sizes[rank] += size
            count += size
    return count


@step
def _rank(flags: int, pinned: int) -> int:
    return _PINNED if flags & pinned else flags // _USE


@kernel
def evict(
    table: Table, shards: Array, pinned: int, limit: int, turns: Array, kept: Array, blank: Array
) -> None:
    """Keep the keys with a flag in `pinned`, and the most used others up to `limit` cells a shard.

    A key loses a use every few turns. `kept` is a shard's worth of scratch cells, and `blank` one
    zeroed cell.
    """
    cells, versions, used = table
    sizes = np.empty(_PINNED + 1, np.int64)
    for shard in shards:
        first, turn = shard << SHARD_BITS, turns[shard]
        count = _copy_candidates(cells, first, pinned, kept, sizes)
        cutoff, spare = _MOST_USES, limit - sizes[_PINNED]  # the rank that fits only in part
        while cutoff > 0 and sizes[cutoff] <= spare:
            cutoff, spare = cutoff - 1, spare - sizes[cutoff]
        toggle_lock(versions, first)
        for at in range(first, first + SHARD_CELLS):
            cells[at] = blank[0]
        used[shard], stays, rank = 0, False, 0
        for index in range(count):
            flags = kept[index].flags
            if flags & HEAD:
                rank = _rank(flags, pinned)
                stays = rank > cutoff or (rank == cutoff and spare > 0)
                if _rank(flags, 0) > 1 and (turn + np.int64(kept[index].key)) % _TURNS_A_USE == 0:
                    flags -= _USE
            if stays:
                spare -= rank == cutoff
                used[shard] += 1
                _insert_key(cells, kept, index, 1, flags)
        toggle_lock(versions, first)


@kernel
def gather(
    cells: Array, versions: Array, stored: Array, keys: Array, out: Array, counts: Array
) -> int:
    """A reader's copy of each key's cells, to an equal share of `out`.

    A count is COLD if the key must be sought on disk, and BUSY if its shard stayed locked.
    Returns the number of those.
    """
    width, unsettled = len(out) // max(len(keys), 1), 0
    for index in range(len(keys)):
        ahead = keys[min(index + LOOKAHEAD, len(keys) - 1)]
        prefetch(cells, word_of(cells, ahead))
        prefetch(cells, word_of(cells, ahead) + 2)
        key, count = keys[index], 0
        shard = word_of(cells, key) >> SHARD_BITS
        for _ in range(_SPINS if key != 0 and len(cells) else 0):
            count = BUSY
            version = load_ordered(versions, shard)
            if version & 1 == 0:
                copied = copy_key(cells, find_head(cells, key), key, out, index * width, width)
                if load_ordered(versions, shard) == version:
                    count = copied
                    break
        if count == 0 and key != 0 and may_hold(stored, key):
            count = COLD
        counts[index] = count
        unsettled += count < 0
    return unsettled
