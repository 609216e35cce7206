"""A reader's own copy of what it has fetched from RocksDB, good until the writer's next flush.

A key leaves the writer's table only after a flush has been announced. So while the count of flushes
stands still, a key that is not in the table has the value that was fetched for it.
"""

import threading

import numpy as np

from clickloom_featurestore.storage.bloom import word_of
from clickloom_featurestore.storage.disk import decode_entries, encode_keys
from clickloom_featurestore.storage.hash_table import ENTRY, LOOKAHEAD
from clickloom_featurestore.storage.rocks import Secondary
from clickloom_featurestore.storage.signals import Signals
from clickloom_models.jit import Array, inline_kernel, kernel, prefetch

_ENTRIES = 1 << 19  # with the entries, 28 MiB
_KEYS_AT_ONCE = 8192
# An entry of another generation is free, so emptying the cache touches no memory.
EXTENT = np.dtype([("key", "<u8"), ("generation", "<i8"), ("start", "<i4"), ("count", "<i4")])
_PENDING = -1


@inline_kernel
def find_extent(extents: Array, generation: int, key: np.uint64) -> int:
    at = word_of(extents, key)
    while extents[at].generation == generation and extents[at].key != key:
        at = at + 1 if at + 1 < len(extents) else 0
    return at


@kernel
def _copy_cached(
    extents: Array, kept: Array, generation: int, keys: Array, out: Array, counts: Array
) -> Array:
    """For each key whose count is negative, copy its cached entries to `out` and set its count.

    Returns the keys that are not cached, once each, and marks them as pending.
    """
    width, unknown, found = len(out) // len(keys), np.empty(len(keys), np.uint64), 0
    for index in range(len(keys)):
        prefetch(extents, word_of(extents, keys[min(index + LOOKAHEAD, len(keys) - 1)]))
        if counts[index] >= 0:
            continue
        extent = extents[find_extent(extents, generation, keys[index])]
        if extent.generation != generation:
            extent.key, extent.generation, extent.count = keys[index], generation, _PENDING
            unknown[found] = keys[index]
            found += 1
        counts[index] = min(extent.count, width)
        for entry in range(counts[index]):
            out[index * width + entry] = kept[extent.start + entry]
    return unknown[:found]


@kernel
def place_extents(extents: Array, generation: int, used: int, keys: Array, sizes: Array) -> None:
    for index in range(len(keys)):
        extent = extents[find_extent(extents, generation, keys[index])]
        extent.key, extent.generation = keys[index], generation
        extent.start, extent.count = used, sizes[index]
        used += sizes[index]


class ReadCache:
    """For the threads of one process. It is emptied when it is full."""

    def __init__(self, database: Secondary, entries: int = _ENTRIES) -> None:
        self._database, self._lock = database, threading.Lock()
        self._extents, self._kept = np.zeros(entries, EXTENT), np.empty(entries, ENTRY)
        self._generation = self._keys = self._used = 0
        self._signals: Signals | None = None

    def settle(self, keys: Array, out: Array, counts: Array, signals: Signals) -> None:
        """Fill in the keys whose count is negative, as of these signals or later."""
        width = len(out) // len(keys)
        most = min(_KEYS_AT_ONCE, len(self._kept) // (2 * width))
        with self._lock:
            for start in range(0, len(keys), most):
                part = slice(start, start + most)
                entries = out[start * width : part.stop * width]
                self._settle_some(keys[part], entries, counts[part], signals)

    def _settle_some(self, keys: Array, out: Array, counts: Array, signals: Signals) -> None:
        if (
            signals != self._signals
            or self._used + len(out) > len(self._kept)
            or self._keys + len(keys) > len(self._extents) * 3 // 4
        ):
            self._generation, self._keys, self._used = self._generation + 1, 0, 0
        self._signals = None  # a failure below must not leave entries pending
        state = self._extents, self._kept, self._generation
        if len(unknown := _copy_cached(*state, keys, out, counts)):
            values = self._database.get(encode_keys(unknown), signals, signals.flushes)
            entries, sizes = decode_entries(unknown, values)
            self._kept[self._used : self._used + len(entries)] = entries
            place_extents(self._extents, self._generation, self._used, unknown, sizes)
            self._keys, self._used = self._keys + len(unknown), self._used + len(entries)
            _copy_cached(*state, keys, out, counts)
        self._signals = signals
