"""Finding a few impressions that are stamped long after all the others.

Counters are read as of the newest impression, and rows older than what the embedding has learned
get no similarities. So one such stamp would spoil the features of an old log for good.
"""

from collections import Counter

import numpy as np

from clickloom_models.jit import Array

_HOUR_US = 3_600_000_000
_FEW = 1000  # one in this many


class Strays:
    """`newest_us` is the newest time that has been counted already."""

    def __init__(self, gap_us: int, newest_us: int) -> None:
        self._gap_us, self._counted_us = gap_us, newest_us
        self._by_hour: Counter[int] = Counter()
        self.newest_us, self.newest_place = 0, ""

    def add(self, times_us: Array, lines: Array, place: str) -> None:
        """`place` is what comes before a line's number."""
        hours, counts = np.unique(times_us // _HOUR_US, return_counts=True)
        self._by_hour.update(dict(zip(hours.tolist(), counts.tolist(), strict=True)))
        if times_us.max(initial=0) > self.newest_us:
            at = times_us.argmax()
            self.newest_us, self.newest_place = int(times_us[at]), f"{place} {lines[at] + 1}"

    def count(self) -> int:
        hours = np.array(sorted(self._by_hour), np.int64)
        later = np.cumsum([self._by_hour[hour] for hour in hours[::-1].tolist()])[::-1]
        gaps_us = hours[1:] * _HOUR_US - np.maximum(hours[:-1] * _HOUR_US, self._counted_us)
        apart = (self._gap_us > 0) & (self._gap_us < gaps_us) & (later[1:] * _FEW <= later[:1])
        return int(later[1:][apart].max(initial=0))
