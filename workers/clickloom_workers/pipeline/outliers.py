"""Rows of the log that are stamped after the stream's time, and wait for it to be counted."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import polars as pl

from clickloom_featurestore.counters.counting import Steps
from clickloom_featurestore.log.reader import END_OF_TIME_US, open_log
from clickloom_featurestore.log.tables import CLICKS, IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_models.jit import Array

KEPT_ROWS = 1 << 16
_EARLIER_WINDOW_US = 7 * 86_400_000_000  # join.window may have been longer when a click joined
# When a row counts. A click does from the later of its own time and its impression's.
_VISIBLE_US = {IMPRESSIONS: pl.col("time_us"), CLICKS: pl.max_horizontal("time_us", "click_us")}


class Outliers:
    """The earliest of them are kept in memory, by time, kind and arrival. The log has the rest.

    `steps_of` is given a table's name and rows of it.
    """

    def __init__(self, project: Project, steps_of: Callable[[str, pl.DataFrame], Steps]) -> None:
        self._project, self._steps_of = project, steps_of
        self._parts: list[Steps] = []  # none, or one
        self._visible_us = np.zeros(0, np.int64)
        self._kept_until_us = -END_OF_TIME_US  # none up to this moment is missing here

    def add(self, steps: Steps, visible_us: Array) -> None:
        if not len(near := np.flatnonzero(visible_us <= self._kept_until_us)):
            return
        steps = Steps.joined([*self._parts, steps.take(near)])
        visible_us = np.concatenate((self._visible_us, visible_us[near]))
        order = np.lexsort((steps.kinds, visible_us))
        if len(order) > 2 * KEPT_ROWS:
            self._kept_until_us = int(visible_us[order[KEPT_ROWS]])
            order = order[visible_us[order] <= self._kept_until_us]
        self._parts, self._visible_us = [steps.take(order)], visible_us[order]

    def due(
        self, after_us: int, time_us: int, ends: Mapping[str, int]
    ) -> Iterator[tuple[Steps, int]]:
        """Take those up to `time_us`, in parts, each with the moment up to which it is complete.

        The rows up to `after_us` have been taken, and those from `ends` on are still to be added.
        """
        while after_us < time_us:
            if self._kept_until_us <= after_us:
                self._load(after_us, ends)
            after_us = min(time_us, self._kept_until_us)
            if count := int(np.searchsorted(self._visible_us, after_us, side="right")):
                (steps,), self._visible_us = self._parts, self._visible_us[count:]
                self._parts = [steps.take(np.arange(count, len(steps)))]
                yield steps.take(np.arange(count)), after_us

    def _load(self, after_us: int, ends: Mapping[str, int]) -> None:
        earliest_us = after_us - max(self._project.settings.join.window.us, _EARLIER_WINDOW_US)
        with open_log(self._project.log) as log:
            tables = {
                IMPRESSIONS: log.between(IMPRESSIONS, after_us + 1, END_OF_TIME_US),
                CLICKS: log.between(CLICKS, earliest_us, END_OF_TIME_US),
            }
            waiting = {
                name: rows.with_columns(visible_us=_VISIBLE_US[name]).filter(
                    pl.col("seq") < ends.get(name, 0), pl.col("visible_us") > after_us
                )
                for name, rows in tables.items()
            }
            times = pl.concat([rows.select("visible_us") for rows in waiting.values()])
            earliest = times.bottom_k(KEPT_ROWS, by="visible_us").collect()["visible_us"].to_numpy()
            is_all = len(earliest) < KEPT_ROWS
            self._kept_until_us = END_OF_TIME_US if is_all else int(earliest.max())
            for name, rows in waiting.items() if len(earliest) else ():
                if len(near := rows.filter(pl.col("visible_us") <= self._kept_until_us).collect()):
                    self.add(self._steps_of(name, near), near["visible_us"].to_numpy())
