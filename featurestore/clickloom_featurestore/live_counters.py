"""Counter features as of now, read from any process."""

import numpy as np

from clickloom_featurestore.cells.reader import CellReader
from clickloom_featurestore.counter_layout import CLOCK_KEY, COUNTER, CounterLayout, read_key
from clickloom_models.jit import Array, kernel


@kernel
def _read_all(families: Array, cells: Array, counts: Array, prior_clicks: float, out: Array) -> int:
    """The keys lie family by family, and the clock is last. Returns its time."""
    rows, width = out.shape[1], len(cells) // len(counts)
    now_us = int(cells[len(cells) - width].impressions) if counts[-1] else 0
    rates = np.empty((rows, width))
    for index in range(len(families)):
        for row in range(rows):
            start = (index * rows + row) * width
            stop = start + counts[index * rows + row]
            read_key(families, index, cells, start, stop, now_us, rates, prior_clicks, out, row)
    return now_us


def read_counters(reader: CellReader, layout: CounterLayout, hashes: Array, out: Array) -> int:
    """Fill float64 `out[feature, row]`, and return the time that it is decayed to."""
    keys = np.empty(len(layout.families) * hashes.shape[1] + 1, np.uint64)
    layout.keys(hashes, keys[:-1].reshape(len(layout.families), -1))
    keys[-1] = CLOCK_KEY  # read last, so that it is no older than any count
    cells, counts = reader.read(keys, len(layout.positions))
    return _read_all(layout.families, cells.view(COUNTER), counts, layout.prior_clicks, out)
