"""The stream's time: that of its newest event, leaving out timestamp outliers.

Counters are read as of this time, and no window closes past it. An event stamped later is logged,
and counts once the stream gets there. The time depends on which events there are, not on their
order or their source. docs/architecture.md has the rule in words.
"""

import time
from typing import Self

import numpy as np
import polars as pl

from clickloom_featurestore.log.manifest import CLICKS, END_OF_TIME_US, IMPRESSIONS, Manifest
from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.settings.input import InputSettings
from clickloom_featurestore.settings.settings import Settings
from clickloom_featurestore.storage.keys import hash_column
from clickloom_models.hashing import combine_each
from clickloom_models.jit import Array

HOUR_US = 3_600_000_000
_TOP_POSITIONS = 10  # only these are traffic, so that one long page cannot pass for many
_ONE_IN = 50  # outliers are at most one impression in this many
_RUNS = 1000
_RECOUNT_IMPRESSIONS = 100_000
_ONE_USER_SHARE = 10  # an hour in which only one user is seen counts for a tenth of its traffic
_COUNTABLE_REQUESTS = 32  # with more bits set than this, too many requests share one
_KEPT_HOURS = 1000  # on each side of the stream's time
# An hour's impressions: how many, the newest one's time, that of the newest click on any, and the
# lowest and highest hash of their users. Each of their requests sets one bit of `requests`.
_TIMES = [(name, "<i8") for name in ("hour", "traffic", "shown_us", "clicked_us")]
_HOUR = np.dtype([*_TIMES, ("low_user", "<u8"), ("high_user", "<u8"), ("requests", "<u8")])


def latest_believable_us() -> int:
    """The end of the wall clock's next hour."""
    return (time.time_ns() // 1000 // HOUR_US + 2) * HOUR_US - 1


def usual_traffic(traffic: Array) -> int:
    """That of the period in which the median impression lies."""
    sizes = np.sort(traffic)
    return int(sizes[np.searchsorted(sizes.cumsum(), sizes.sum() / 2)]) if len(sizes) else 0


def count_before_outliers(starts_us: Array, traffic: Array, settings: InputSettings) -> int:
    """Of these rising periods of time, how many come before the first that holds outliers."""
    count = int(np.searchsorted(starts_us, latest_believable_us(), side="right"))
    totals = traffic[:count].cumsum()
    if not (settings.max_gap.us and count and totals[-1] >= _ONE_IN):
        return count
    most = max(settings.max_outliers, usual_traffic(traffic[:count]) // 4)
    few = min(int(totals[-1]) // _ONE_IN, most)
    # Where the log would end without its newest few impressions, without twice as many, and so on.
    ends_us = starts_us[np.searchsorted(totals, np.arange(totals[-1] - few, 0, -few)[:_RUNS])]
    # A stream that pauses each night may pause again. The two longest pauses may be accidents.
    slow_us = np.sort(-np.diff(ends_us))[-3]
    first = int(np.searchsorted(starts_us, ends_us[0]))
    far = np.flatnonzero(np.diff(starts_us[first:count]) > max(settings.max_gap.us, 3 * slow_us))
    return first + int(far[0]) + 1 if len(far) else count


def _earliest_next_us(manifest: Manifest) -> int:
    """Time goes back only in a small log, such as one that began with an outlier.

    Its counters are then counted again, which a large log would take too long for.
    """
    is_whole = manifest.horizon.time_us == -END_OF_TIME_US
    is_small = manifest.event_counts.impressions <= _RECOUNT_IMPRESSIONS
    return 0 if is_whole and is_small else manifest.newest_us


def _weighed_traffic(hours: Array) -> Array:
    """Discount the hours of one user or of a few long pages, unless the stream is like that."""
    traffic, requests = hours["traffic"], np.bitwise_count(hours["requests"]).astype(np.int64)
    is_long = (requests <= _COUNTABLE_REQUESTS) & (traffic > _TOP_POSITIONS * requests)
    if 2 * is_long.sum() < len(hours):  # else its rows may merely share coarse timestamps
        traffic = np.where(is_long, _TOP_POSITIONS * requests, traffic)
    is_one_user = (hours["low_user"] == hours["high_user"]) & (hours["low_user"] != 0)
    if 2 * traffic[is_one_user].sum() < traffic.sum():
        traffic = np.where(is_one_user, -(-traffic // _ONE_USER_SHARE), traffic)
    return traffic


class StreamClock:
    """Knows the log's traffic by the hour. The writer tells it of each row that it adds."""

    def __init__(self, manifest: Manifest, settings: Settings) -> None:
        self._settings = settings.input
        self._hours = np.frombuffer(manifest.hours, _HOUR).copy()
        self._take_time(manifest.newest_us, is_fixed=True)

    @classmethod
    def of_log(cls, log: Log, settings: Settings) -> Self:
        """Afresh, from every row."""
        clock = cls(Manifest(), settings)
        for segment in log.manifest.table(IMPRESSIONS).segments:
            columns = "time_us", "position", "request_id", "user_id"
            rows = log.scan(IMPRESSIONS, [segment]).select(columns).collect()
            clock.add_impressions(rows, hash_column(rows["user_id"]))
        for rows in log.batches(CLICKS, 0, 1 << 20):
            clock.add_clicks(rows["time_us"].to_numpy(), rows["click_us"].to_numpy())
        clock._take_time(max(log.manifest.start_us, 0))
        return clock

    def stored(self) -> bytes:
        """For `Manifest.hours`."""
        now = int(np.searchsorted(self._hours["shown_us"], self.shown_us, side="right"))
        self._hours = self._hours[max(now - _KEPT_HOURS, 0) : now + _KEPT_HOURS]
        return self._hours.tobytes()

    def add_impressions(self, shown: pl.DataFrame, users: Array) -> None:
        """`users` are hashes. A request with no id goes by its time."""
        times_us, positions = shown["time_us"].to_numpy(), shown["position"].to_numpy()
        rows, requests = self._rows(times_us), hash_column(shown["request_id"])
        names = np.where(requests, requests, times_us.astype(np.uint64))
        bits = combine_each(np.ones_like(names), names) % 64
        np.bitwise_or.at(self._hours["requests"], rows, 1 << bits)
        np.add.at(self._hours["traffic"], rows, (positions <= _TOP_POSITIONS).astype(np.int64))
        np.minimum.at(self._hours["low_user"], rows, users)
        np.maximum.at(self._hours["high_user"], rows, users)

    def add_clicks(self, times_us: Array, clicks_us: Array) -> None:
        """`times_us` are their impressions'."""
        rows = self._rows(times_us)
        np.maximum.at(self._hours["clicked_us"], rows, clicks_us)

    def advance(self, manifest: Manifest) -> None:
        """Set `time_us` to what it is with the rows added since this commit, and by the clock."""
        self._take_time(_earliest_next_us(manifest))

    def _take_time(self, earliest_us: int, *, is_fixed: bool = False) -> None:
        hours, traffic = self._hours, _weighed_traffic(self._hours)
        starts_us = hours["hour"] * HOUR_US
        count = 0 if is_fixed else count_before_outliers(starts_us, traffic, self._settings)
        past = hours[: max(count, np.searchsorted(hours["shown_us"], earliest_us, side="right"))]
        clicks_us = past["clicked_us"][past["clicked_us"] <= latest_believable_us()]
        self.shown_us = int(past["shown_us"].max(initial=0))  # the newest impression's time
        # The start of the first hour that has outliers.
        self.waiting_us = int(starts_us[len(past)]) if len(past) < len(hours) else END_OF_TIME_US
        self.time_us = max(self.shown_us, int(clicks_us.max(initial=0)), earliest_us)

    def _rows(self, times_us: Array) -> Array:
        """The place of each time's hour, which is added if it is new, and learns of that time."""
        hours, known = times_us // HOUR_US, self._hours["hour"]
        changes = hours[np.flatnonzero(np.diff(hours, prepend=-1))]  # few, as times mostly rise
        if len(new := np.setdiff1d(changes, known)):
            added = np.zeros(len(new), _HOUR)
            added["hour"], added["low_user"] = new, np.iinfo(np.uint64).max
            self._hours = np.insert(self._hours, np.searchsorted(known, new), added)
        rows = np.searchsorted(self._hours["hour"], hours)
        np.maximum.at(self._hours["shown_us"], rows, times_us)
        return rows
