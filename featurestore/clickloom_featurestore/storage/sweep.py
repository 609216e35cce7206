"""Deleting the keys that are no longer needed from RocksDB and its filter."""

from collections.abc import Callable, Iterator

import numpy as np

from clickloom_featurestore.storage.bloom import add_keys
from clickloom_featurestore.storage.disk import Disk
from clickloom_models.jit import Array

# Given the entries of whole keys, and the index of each key's first entry: which keys may go.
IsDead = Callable[[Array, Array], Array]
_KEYS_AT_ONCE = 1 << 18
_END = 1 << 64


def ranges(disk: Disk) -> Iterator[tuple[range, Array, Array]]:
    """Every key, a range at a time: its entries, and the index of each key's first entry."""
    first = 1
    while first < _END:
        entries, counts = disk.scan(first, _KEYS_AT_ONCE)
        if not len(counts):
            return
        stop = int(entries["key"][-1]) + 1 if len(counts) == _KEYS_AT_ONCE else _END
        yield range(first, stop), entries, np.cumsum(counts) - counts
        first = stop


def sweep(disk: Disk, is_dead: IsDead) -> Iterator[Array]:
    """Yields the deleted keys, a range at a time. A flush may run between two steps, not in one."""
    for span, entries, starts in ranges(disk):
        keys, dead = entries["key"][starts], is_dead(entries, starts)
        if dead.any():
            disk.delete(keys[dead])
            _refilter(disk.filter, span.start, span.stop, keys[~dead])
        yield keys[dead]
    disk.save_filter()


def _refilter(words: Array, first: int, stop: int, kept: Array) -> None:
    """Redo the words that only this range uses. A kept key's bits are never unset, even briefly."""
    low, high = (((key >> 32) * len(words)) >> 32 for key in (first, stop))
    own = slice(low + (first > 1), high)
    fresh = np.zeros(len(words), np.uint64)
    add_keys(fresh, kept)
    words[own] = fresh[own]
