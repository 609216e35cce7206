"""Each partition's progress in event time, and the watermark over all of them."""

from collections.abc import Iterable

import msgspec

from clickloom_featurestore.log.reader import END_OF_TIME_US

Partition = tuple[str, int]


class PartitionProgress(msgspec.Struct, array_like=True):
    read_us: int = 0  # settled progress over the messages fetched
    released_us: int = 0  # progress at the last message released, which may be provisional
    behind: bool = True  # the broker has more
    held: int = 0  # events fetched and not released
    blocked: bool = False  # the broker has more, even if an open transaction hides it

    @property
    def passed_us(self) -> int:
        """Every event before this time has been released, except late ones."""
        return min(self.read_us, self.released_us)


def release_bound_us(partitions: Iterable[PartitionProgress]) -> int:
    """Every event before this time has been fetched from these partitions."""
    return min((each.read_us for each in partitions if each.behind), default=END_OF_TIME_US)


class Watermark:
    """The slowest partition's event time, less the allowed lateness.

    A partition with nothing to fetch does not hold it back; one that is behind does. When none has
    anything to fetch, it advances with the clock. That is provisional: it is not stored.
    It never passes `now_s`, the Unix time.
    """

    def __init__(self, lateness_us: int, newest_us: int, now_s: float) -> None:
        self._lateness_us = lateness_us
        self._start_us = newest_us
        self._newest_us, self._newest_at_s = newest_us, now_s

    def time_us(self, partitions: list[PartitionProgress], now_s: float) -> int:
        newest_us = max(self._start_us, *(each.released_us for each in partitions))
        if newest_us != self._newest_us:
            self._newest_us, self._newest_at_s = newest_us, now_s
        idle_us = self._newest_us + round((now_s - self._newest_at_s) * 1e6)
        unfinished = (p.passed_us for p in partitions if p.behind or p.held or p.blocked)
        return min(*unfinished, idle_us, round(now_s * 1e6)) - self._lateness_us
