"""How far event time has safely advanced across partitions."""

from collections.abc import Hashable


class Watermark:
    """The slowest partition's event time, less the allowed lateness.

    A partition with nothing to fetch does not hold it back; one that is behind does. When none has
    anything to fetch, it advances with the clock. It is not kept, so that is only provisional.
    """

    def __init__(self, lateness_us: int, newest_us: int, now_s: float) -> None:
        self._lateness_us = lateness_us
        self._times_us: dict[Hashable, int] = {}
        self._behind: set[Hashable] = set()
        self._newest_us, self._newest_at_s = newest_us, now_s

    @property
    def is_caught_up(self) -> bool:
        return not self._behind

    def fell_behind(self, partition: Hashable) -> None:
        self._behind.add(partition)

    def caught_up(self, partition: Hashable) -> None:
        self._behind.discard(partition)

    def saw(self, partition: Hashable, time_us: int, now_s: float) -> None:
        self._times_us[partition] = max(self._times_us.get(partition, 0), time_us)
        self._newest_us, self._newest_at_s = max(self._newest_us, time_us), now_s

    def time_us(self, now_s: float) -> int:
        idle_us = self._newest_us + round((now_s - self._newest_at_s) * 1e6)
        slowest_us = min((self._times_us.get(each, 0) for each in self._behind), default=idle_us)
        return slowest_us - self._lateness_us
