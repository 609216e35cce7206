"""The hash table in memory: one writer, any number of readers, a seqlock on each shard.

A key owns one entry for each slot it uses. Probing is linear and ignores the slot, so a key's
entries follow its first, the head, within one run of filled entries. The head has the key's flags.
"""

from typing import NamedTuple, Self

import numpy as np

from clickloom_featurestore.storage.bloom import may_hold, word_of
from clickloom_models.jit import Array, inline_kernel, kernel, load_ordered, prefetch, store_ordered

SHARD_BITS = 11
SHARD_ENTRIES = 1 << SHARD_BITS
FILL_LIMIT = SHARD_ENTRIES * 3 // 4
ANY_SLOT = 255  # asks for the key's head, to read: nothing is added or marked dirty
ABSENT, COLD, BUSY = -1, -2, -3  # in place of an entry's index, or of a count of entries
HEAD, DIRTY, FLUSHING = 1, 2, 4
# The other flags count the flushes that a key has changed in. They are stored with it.
_USE, _MOST_USES, _PINNED, _TURNS_A_USE = 8, 31, 32, 8
LOOKAHEAD = 12
_SPINS = 20_000


def entry_dtype(first: tuple[str, str], second: tuple[str, str], tag: tuple[str, str]) -> np.dtype:
    """A 32-byte entry whose owner names its two 8-byte values and one 4-byte value."""
    trailer = [("slot", "u1"), ("flags", "u1"), ("spare", "<u2")]
    return np.dtype([("key", "<u8"), first, second, tag, *trailer], align=True)


ENTRY = entry_dtype(("first", "<u8"), ("second", "<u8"), ("tag", "<u4"))
_SHARD_BYTES = SHARD_ENTRIES * ENTRY.itemsize + 16


class Table(NamedTuple):
    entries: Array
    versions: Array  # for each shard; odd while it is being written
    used: Array  # entries filled in each shard

    @classmethod
    def over(cls, memory: Array) -> Self:
        """Lay a table over bytes that are zero, or that hold one already."""
        shards = len(memory) // _SHARD_BYTES
        entry_bytes = shards * SHARD_ENTRIES * ENTRY.itemsize
        counts = memory[entry_bytes : entry_bytes + 16 * shards].view(np.int64)
        return cls(memory[:entry_bytes].view(ENTRY), counts[:shards], counts[shards:])


@inline_kernel
def _following(at: int) -> int:
    return (at & ~(SHARD_ENTRIES - 1)) | ((at + 1) & (SHARD_ENTRIES - 1))


@inline_kernel
def toggle_lock(versions: Array, at: int) -> None:
    """The writer calls this before and after it changes entry `at`."""
    store_ordered(versions, at >> SHARD_BITS, versions[at >> SHARD_BITS] + 1)


@inline_kernel
def find_head(entries: Array, key: np.uint64) -> int:
    """The key's first entry, or the empty one where it would go."""
    at = word_of(entries, key)
    for _ in range(SHARD_ENTRIES):
        if entries[at].key == key or entries[at].key == 0:
            break
        at = _following(at)
    return at


@inline_kernel
def copy_key(entries: Array, head: int, key: np.uint64, out: Array, start: int, room: int) -> int:
    """Copy the key's entries to `out[start:]`, and count them."""
    at, count = head, 0
    for _ in range(SHARD_ENTRIES):
        if entries[at].key == 0 or count == room:
            break
        if entries[at].key == key:
            out[start + count] = entries[at]
            count += 1
        at = _following(at)
    return count


@inline_kernel
def _insert_key(entries: Array, source: Array, start: int, count: int, flags: int) -> None:
    at = word_of(entries, source[start].key)
    for index in range(count):
        while entries[at].key != 0:
            at = _following(at)
        entries[at] = source[start + index]
        entries[at].flags = flags if index == 0 else 0


@kernel
def reserve(
    table: Table, stored: Array, keys: Array, slots: Array, rows: Array
) -> tuple[int, bool]:
    """Set `rows` to the entry of each key and slot, adding zeroed entries as needed.

    A key that is not here, and that the filter `stored` may hold, gets COLD. Returns the number of
    keys that became dirty, and whether there was room for all.
    """
    entries, versions, used = table
    dirtied = 0
    for index in range(len(keys)):
        ahead = keys[min(index + 2 * LOOKAHEAD, len(keys) - 1)]
        prefetch(entries, word_of(entries, ahead))
        prefetch(entries, word_of(entries, ahead) + 2)
        prefetch(entries, word_of(entries, ahead) + 4)
        prefetch(stored, word_of(stored, ahead))
        key, slot = keys[index], slots[index]
        rows[index] = ABSENT
        if key == 0:
            continue
        head = at = find_head(entries, key)
        if entries[head].key == 0:
            if may_hold(stored, key):
                rows[index] = COLD
                continue
            if slot == ANY_SLOT:
                continue
        elif slot == ANY_SLOT:
            rows[index] = head
            continue
        else:
            while entries[at].key != 0 and (entries[at].key != key or entries[at].slot != slot):
                at = _following(at)
        if entries[at].key == 0:
            if used[at >> SHARD_BITS] >= FILL_LIMIT:
                return dirtied, False
            used[at >> SHARD_BITS] += 1
            toggle_lock(versions, at)
            entries[at].key, entries[at].slot = key, slot
            toggle_lock(versions, at)
        dirtied += not entries[head].flags & DIRTY
        entries[head].flags |= HEAD | DIRTY
        rows[index] = at
    return dirtied, True


@kernel
def load(table: Table, fetched: Array) -> bool:
    """Add whole keys, whose entries lie together in `fetched`, as clean. False if out of room."""
    entries, versions, used = table
    start = 0
    while start < len(fetched):
        stop = start + 1
        while stop < len(fetched) and fetched[stop].key == fetched[start].key:
            stop += 1
        home = word_of(entries, fetched[start].key)
        if used[home >> SHARD_BITS] + stop - start > FILL_LIMIT:
            return False
        used[home >> SHARD_BITS] += stop - start
        toggle_lock(versions, home)
        flags = fetched[start].flags & ~(DIRTY | FLUSHING) | HEAD
        _insert_key(entries, fetched, start, stop - start, flags)
        toggle_lock(versions, home)
        start = stop
    return True


@kernel
def take_dirty(entries: Array, out: Array) -> int:
    """Copy every entry of every dirty key to `out`, mark the keys FLUSHING, and count them."""
    count = 0
    for at in range(len(entries)):
        if entries[at].flags & DIRTY:
            uses = min(entries[at].flags // _USE + 1, _MOST_USES)
            entries[at].flags = uses * _USE | FLUSHING | HEAD
            count += copy_key(entries, at, entries[at].key, out, count, ANY_SLOT)
        elif entries[at].flags & FLUSHING:
            entries[at].flags &= ~FLUSHING
    return count


@inline_kernel
def _copy_candidates(entries: Array, first: int, pinned: int, out: Array, sizes: Array) -> int:
    """Copy a shard's keys that may stay, and count their entries by rank, pinned ones last."""
    count = 0
    for rank in range(len(sizes)):
        sizes[rank] = 0
    for at in range(first, first + SHARD_ENTRIES):
        rank = _rank(entries[at].flags, pinned)
        if rank > 1:
            size = copy_key(entries, at, entries[at].key, out, count, ANY_SLOT)
            sizes[rank] += size
            count += size
    return count


@inline_kernel
def _rank(flags: int, pinned: int) -> int:
    return _PINNED if flags & pinned else flags // _USE


@kernel
def evict(
    table: Table, shards: Array, pinned: int, limit: int, turns: Array, kept: Array, blank: Array
) -> None:
    """Keep the keys with a flag in `pinned`, and the most used, up to `limit` entries a shard.

    A key loses a use every few turns. `kept` is a shard's worth of scratch entries, and `blank` one
    zeroed entry.
    """
    entries, versions, used = table
    sizes = np.empty(_PINNED + 1, np.int64)
    for shard in shards:
        first, turn = shard << SHARD_BITS, turns[shard]
        count = _copy_candidates(entries, first, pinned, kept, sizes)
        cutoff, spare = _MOST_USES, limit - sizes[_PINNED]  # the rank that fits only in part
        while cutoff > 0 and sizes[cutoff] <= spare:
            cutoff, spare = cutoff - 1, spare - sizes[cutoff]
        toggle_lock(versions, first)
        for at in range(first, first + SHARD_ENTRIES):
            entries[at] = blank[0]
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
                _insert_key(entries, kept, index, 1, flags)
        toggle_lock(versions, first)


@kernel
def gather(
    entries: Array, versions: Array, stored: Array, keys: Array, out: Array, counts: Array
) -> int:
    """A reader's copy of each key's entries, to an equal share of `out`.

    A count is COLD if the key must be sought on disk, and BUSY if its shard stayed locked.
    Returns the lowest count.
    """
    width, lowest = len(out) // max(len(keys), 1), 0
    for index in range(len(keys)):
        ahead = keys[min(index + LOOKAHEAD, len(keys) - 1)]
        prefetch(entries, word_of(entries, ahead))
        prefetch(entries, word_of(entries, ahead) + 2)
        key, count = keys[index], 0
        shard = word_of(entries, key) >> SHARD_BITS
        for _ in range(_SPINS if key != 0 and len(entries) else 0):
            count = BUSY
            version = load_ordered(versions, shard)
            if version & 1 == 0:
                copied = copy_key(entries, find_head(entries, key), key, out, index * width, width)
                if load_ordered(versions, shard) == version:
                    count = copied
                    break
        if count == 0 and key != 0 and may_hold(stored, key):
            count = COLD
        counts[index] = count
        lowest = min(lowest, count)
    return lowest
