"""Counting impressions and clicks. The live store and the history replay both run this."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from clickloom_featurestore.counters.layout import (
    CLOCK_KEY,
    COUNTER,
    CounterLayout,
    half_lives,
    read_key,
)
from clickloom_featurestore.storage.hash_table import ANY_SLOT, LOOKAHEAD, copy_key, toggle_lock
from clickloom_featurestore.storage.store import EntryStore
from clickloom_models.coec import count
from clickloom_models.jit import Array, kernel, prefetch

READ, IMPRESSION, CLICK = 0, 1, 2  # at one moment, reads come first: they see only the past
_CHUNK_STEPS = 2048  # few enough that their entries stay in cache between finding and counting


@dataclass(frozen=True, slots=True)
class Steps:
    """What to do to the counters, in order. A click has its impression's time, slot and hashes."""

    kinds: Array  # uint8
    times_us: Array  # int64
    slots: Array  # uint8; ignored for a read
    hashes: Array  # uint64 [field, step]

    def __len__(self) -> int:
        return len(self.kinds)

    @classmethod
    def of(cls, kind: int, times_us: Array, slots: Array, hashes: Array) -> Self:
        return cls(np.full(len(slots), kind, np.uint8), np.array(times_us), slots, hashes)

    @classmethod
    def joined(cls, parts: list[Steps]) -> Self:
        columns = zip(*((p.kinds, p.times_us, p.slots, p.hashes) for p in parts), strict=True)
        return cls(*(np.concatenate(column, axis=-1) for column in columns))

    def take(self, steps: Array, kind: int | None = None) -> Steps:
        kinds = self.kinds[steps] if kind is None else np.full(len(steps), kind, np.uint8)
        hashes = self.hashes.take(steps, axis=1)
        return Steps(kinds, self.times_us[steps], self.slots[steps], hashes)


@kernel
def _run(
    entries: Array,
    versions: Array,
    families: Array,
    rows: Array,
    kinds: Array,
    times_us: Array,
    prior_clicks: float,
    rates: Array,
    out: Array,
    first_read: int,
) -> int:
    steps, width = len(kinds), rates.shape[1]
    eras, weights, found = (
        np.empty(steps, np.int64),
        np.empty(steps),
        np.empty(width, entries.dtype),
    )
    read = first_read
    for index in range(len(families)):
        if index == 0 or families[index].half_life_us != families[index - 1].half_life_us:
            for step in range(steps):
                time = half_lives(families, index, times_us[step])
                eras[step] = np.floor(time)
                weights[step] = np.exp2(time - np.floor(time))
        read = first_read
        for step in range(steps):
            prefetch(entries, rows[index, min(step + LOOKAHEAD, steps - 1)])
            at = rows[index, step]
            if kinds[step] == READ:
                size = copy_key(entries, at, entries[at].key, found, 0, width) if at >= 0 else 0
                now_us = times_us[step]
                read_key(families, index, found, 0, size, now_us, rates, prior_clicks, out, read)
                read += 1
            elif at >= 0:
                toggle_lock(versions, at)
                count(entries, at, eras[step], weights[step], kinds[step] == CLICK)
                toggle_lock(versions, at)
    return read


class Counters:
    def __init__(self, layout: CounterLayout, store: EntryStore) -> None:
        self.layout, self.store = layout, store
        # A chunk must fit even if every key in it comes from disk with every slot in use.
        worst_case = 2 * len(layout.families) * len(layout.positions)
        self._chunk = int(np.clip(len(store.table.entries) // worst_case, 1, _CHUNK_STEPS))

    @property
    def _entries(self) -> Array:
        return self.store.table.entries.view(COUNTER)

    @property
    def clock_us(self) -> int:
        at = self.store.reserve(np.array([CLOCK_KEY]), np.full(1, ANY_SLOT, np.uint8))[0]
        return int(self._entries["impressions"][at]) if at >= 0 else 0

    def advance_clock(self, time_us: int) -> None:
        """Online reads decay to the clock, so move it before counting later events."""
        at = self.store.reserve(np.array([CLOCK_KEY]), np.zeros(1, np.uint8))[0]
        self._entries["impressions"][at] = max(self._entries["impressions"][at], time_us)

    def run(self, steps: Steps, table: str | None = None, seq: Array | None = None) -> Array:
        """Apply the steps, and return float64 [feature, read].

        Where the steps are rows of a log table, `seq` has their numbers, and the store's position
        in that table follows them.
        """
        layout, reads = self.layout, int(np.count_nonzero(steps.kinds == READ))
        out, rates = np.empty((len(layout.names), reads)), np.empty((reads, len(layout.positions)))
        slots = np.where(steps.kinds == READ, np.uint8(ANY_SLOT), steps.slots)
        entries, read = self._entries, 0
        for start in range(0, len(steps), self._chunk):
            part = slice(start, start + self._chunk)
            keys = layout.keys(steps.hashes[:, part])
            rows = self.store.reserve(keys.ravel(), np.tile(slots[part], len(keys)))
            read = _run(
                entries,
                self.store.table.versions,
                layout.families,
                rows.reshape(keys.shape),
                steps.kinds[part],
                steps.times_us[part],
                layout.prior_clicks,
                rates,
                out,
                read,
            )
            if table is not None and seq is not None:
                self.store.advance({table: int(seq[part][-1]) + 1})
        return out
