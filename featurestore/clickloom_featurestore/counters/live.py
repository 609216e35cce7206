"""Counter features as of now, read from any process."""

import numpy as np

from clickloom_featurestore.counters.layout import CLOCK_KEY, COUNTER, CounterLayout, read_key
from clickloom_featurestore.storage.reader import EntryReader
from clickloom_models.jit import Array, kernel


@kernel
def _drop_repeats(keys: Array, rows: int) -> Array:
    """The ads of one page share their query and user. Marks a key that equals the one before it."""
    repeats = np.empty(len(keys), np.bool_)
    for at in range(len(keys) - 1, -1, -1):
        repeats[at] = at % rows != 0 and keys[at] == keys[at - 1]
        if repeats[at]:
            keys[at] = 0
    return repeats


@kernel
def _read_all(
    families: Array, entries: Array, counts: Array, repeats: Array, prior_clicks: float, out: Array
) -> int:
    """The keys lie family by family, and the clock is last. Returns its time."""
    rows, width = out.shape[1], len(entries) // len(counts)
    now_us = int(entries[len(entries) - width].impressions) if counts[-1] else 0
    rates = np.empty((rows, width))
    for index in range(len(families)):
        for row in range(rows):
            at = index * rows + row
            if not repeats[at]:
                start, stop = at * width, at * width + counts[at]
                read_key(
                    families, index, entries, start, stop, now_us, rates, prior_clicks, out, row
                )
            elif index == 0:
                for slot in range(width):
                    rates[row, slot] = rates[row - 1, slot]
            else:
                for feature in range(families[index].first, families[index].last):
                    out[feature, row] = out[feature, row - 1]
    return now_us


def read_counters(reader: EntryReader, layout: CounterLayout, hashes: Array, out: Array) -> int:
    """Fill float64 `out[feature, row]`, and return the time that it is decayed to."""
    families, rows = layout.families, hashes.shape[1]
    keys = np.empty(len(families) * rows + 1, np.uint64)
    layout.keys(hashes, keys[:-1].reshape(len(families), rows))
    keys[-1] = CLOCK_KEY  # read last, so that it is no older than any count
    repeats = _drop_repeats(keys, max(rows, 1))
    entries, counts = reader.read(keys, len(layout.positions), COUNTER)
    return _read_all(families, entries, counts, repeats, layout.prior_clicks, out)
