"""The merge policy alone, over far more commits than files could be written for."""

import random

import pytest

from clickloom_featurestore.log.manifest import Segment
from clickloom_featurestore.log.writer import _MANY_FILES, _MERGE_ROWS, _mergeable

_chance = random.Random(0)
RATES = {
    "trickle": lambda: 3,
    "full rate": lambda: 60_000,
    "bursts": lambda: _chance.choice([2] * 9 + [60_000]),
    "just too large to merge": lambda: 2100,
}


@pytest.mark.parametrize("rate", RATES)
def test_file_count_follows_the_rows_and_not_the_commits(rate):
    segments, stop, copied = (), 0, 0
    for commit in range(4000):
        first, stop = stop, stop + RATES[rate]()
        segments += (Segment(str(commit), first, stop, 0, 0),)
        if commit % 3 == 0 and (parts := _mergeable(segments)):  # the tables take turns
            at = segments.index(parts[0])
            merged = Segment("", parts[0].first, parts[-1].stop, 0, 0, parts[0].merges + 1)
            segments = (*segments[:at], merged, *segments[at + len(parts) :])
            copied += merged.stop - merged.first
    assert len(segments) <= max(_MANY_FILES, 2 * stop / _MERGE_ROWS) + 160
    assert copied <= 4 * stop
