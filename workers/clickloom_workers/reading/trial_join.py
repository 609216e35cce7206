"""Clicks matched to impressions with no window, to show what a window would keep."""

from collections import Counter

import polars as pl

from clickloom_workers.events.batch import Kind, event_schema
from clickloom_workers.reading.sorting import Spool

_COLUMNS = ("id", "pair", "time_us", "position")


class TrialJoin:
    """Holds the clicks in memory, and the impressions in the spool."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._impressions = spool, list[range]()
        self._clicks = [pl.DataFrame(schema=event_schema(())).select(_COLUMNS)]
        self.kinds, self.positions = Counter[int](), Counter[int]()

    def add(self, events: pl.DataFrame) -> None:
        shown = events.filter(kind=Kind.IMPRESSION).select(_COLUMNS)
        self._impressions.append(self._spool.put(shown))
        self._clicks.append(events.filter(kind=Kind.CLICK).select(_COLUMNS))
        self.kinds.update(dict(events["kind"].value_counts().rows()))
        self.positions.update(dict(shown["position"].value_counts().rows()))

    def matches(self) -> pl.DataFrame:
        """Each impression's first click, with `delay_s` and `position` if it has been added."""
        clicks = pl.concat(self._clicks).sort("time_us").unique(["id", "pair"], keep="first")
        clicks = clicks.select("id", "pair", clicked_us="time_us").with_row_index()
        found = [self._clicks[0].select("time_us", "position", index=pl.lit(0, pl.UInt32)).clear()]
        for shown in map(self._spool.get, self._impressions):
            for key in ("id", "pair"):
                joined = shown.filter(pl.col(key) != 0).join(clicks, key)
                found.append(joined.select("time_us", "position", "index"))
        clicks = clicks.join(pl.concat(found).unique("index", keep="first"), "index", "left")
        return clicks.select("position", delay_s=(pl.col("clicked_us") - pl.col("time_us")) / 1e6)
