"""Clicks matched to impressions with no window, to show what a window would keep."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from clickloom_models.jit import Array
from clickloom_workers.events.batch import Kind
from clickloom_workers.reading.sorting import Spool

_COLUMNS = ("id", "pair", "time_us", "position")


@dataclass(frozen=True, slots=True)
class Matches:
    """Of clicks on one impression, only the first is here."""

    clicks: int
    # For each click that has its impression.
    delays_us: Array
    positions: Array


class TrialJoin:
    """Holds the clicks in memory, and the impressions in the spool."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._impressions: list[range] = []
        self._clicks: list[pl.DataFrame] = []
        self.impressions_by_position: Counter[int] = Counter()

    def add(self, events: pl.DataFrame) -> None:
        shown, clicks = (
            events.select(_COLUMNS).filter(events["kind"] == kind)
            for kind in (Kind.IMPRESSION, Kind.CLICK)
        )
        self._impressions.append(self._spool.put(shown))
        self._clicks.append(clicks)
        self.impressions_by_position.update(dict(shown["position"].value_counts().rows()))

    def matches(self) -> Matches:
        if not self._clicks:
            return Matches(0, np.zeros(0), np.zeros(0))
        clicks = pl.concat(self._clicks).sort("time_us").unique(["id", "pair"], keep="first")
        shown_us, positions = np.zeros((2, len(clicks)), np.int64)
        for name in ("pair", "id") if len(clicks) else ():
            for rows, shown in self._named_by(name, clicks[name].to_numpy()):
                shown_us[rows], positions[rows] = shown["time_us"], shown["position"]
        joined = positions > 0
        delays_us = clicks["time_us"].to_numpy() - shown_us
        return Matches(len(clicks), delays_us[joined], positions[joined])

    def _named_by(self, name: str, keys: Array) -> Iterator[tuple[Array, pl.DataFrame]]:
        """The rows of `keys` that name an impression, with those impressions."""
        order = np.argsort(keys)
        known = keys[order]
        for extent in self._impressions:
            shown = self._spool.get(extent)
            theirs = shown[name].to_numpy()
            at = np.minimum(np.searchsorted(known, theirs), len(known) - 1)
            found = (known[at] == theirs) & (theirs != 0)
            yield order[at[found]], shown.filter(found)
