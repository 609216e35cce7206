"""How far each partition has come in event time, and what follows from that."""

from collections.abc import Iterable

import msgspec

from clickloom_featurestore.log.reader import END_OF_TIME_US

Partition = tuple[str, int]


class Mark(msgspec.Struct, array_like=True):
    read_us: int = 0  # the partition's progress over the messages fetched, where it is settled
    released_us: int = 0  # its progress at the last message passed on, which may be provisional
    behind: bool = True  # the broker has more
    held: int = 0  # events fetched and not passed on
    blocked: bool = False  # the broker has more, even if an open transaction hides it

    @property
    def passed_us(self) -> int:
        """No event before this time is still to be passed on, but for late ones."""
        return min(self.read_us, self.released_us)


def release_bound_us(marks: Iterable[Mark]) -> int:
    """Every event before this time has been fetched from these partitions."""
    return min((mark.read_us for mark in marks if mark.behind), default=END_OF_TIME_US)


class Watermark:
    """The slowest partition's event time, less the allowed lateness.

    A partition with nothing to fetch does not hold it back; one that is behind does. When none has
    anything to fetch, it advances with the clock. It is not kept, so that is only provisional.
    It never passes `now_s`, the Unix time.
    """

    def __init__(self, lateness_us: int, newest_us: int, now_s: float) -> None:
        self._lateness_us = lateness_us
        self._start_us = newest_us
        self._newest_us, self._newest_at_s = newest_us, now_s

    def time_us(self, marks: list[Mark], now_s: float) -> int:
        newest_us = max(self._start_us, *(mark.released_us for mark in marks))
        if newest_us != self._newest_us:
            self._newest_us, self._newest_at_s = newest_us, now_s
        idle_us = self._newest_us + round((now_s - self._newest_at_s) * 1e6)
        unfinished = (mark.passed_us for mark in marks if mark.behind or mark.held or mark.blocked)
        return min(*unfinished, idle_us, round(now_s * 1e6)) - self._lateness_us
