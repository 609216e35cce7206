"""Finding unlabelled click outages: a dead click stream must not pass for ads that nobody likes.

Each minute's clicks are set against the rate of the labelled minutes before it, by a Poisson CUSUM
(Page, 1954). Evidence adds up over minutes, so one rule serves a busy stream and a quiet one.

Expected clicks depend on position. They are computed for two extremes, that every position is
clicked alike and that clicks fall with the square of the position, and the lower one is used. So
pages can grow or shrink with no alarm, and clicks need not be joined to their positions.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from clickloom_featurestore.log.manifest import END_OF_TIME_US, ClickOutage, Labels
from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.tables import CLICKS, IMPRESSIONS
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.jit import Array, kernel

MINUTE_US = 60_000_000
_EXAMINED = "examined"  # impressions, each weighted by 1 / position**2
_LONGEST_STEP_US = 10_000_000
_LOOKAHEAD_US = 5 * MINUTE_US
# The click rates of the two hypotheses, a slow stream and a dead one, as shares of the usual rate.
# Evidence for a dead stream grows while clicks are below 28% of those expected.
_SLOW_SHARE, _DEAD_SHARE = 0.6, 0.1
_EVIDENCE = 14.0  # a log likelihood ratio: 28 clicks were expected, and none came
_HALF_LIFE_MINUTES = 3 * 1440
_LEAST_CLICKS = 30.0  # to know a rate
_CLICKLESS_IMPRESSIONS = 2000  # this many with no click yet is a click stream that never began


@kernel
def _run_cusum(
    minutes: Array, shown: Array, examined: Array, clicks: Array, patience: int, missed: Array
) -> None:
    """Set `missed` to the expected clicks of each unlabelled minute."""
    usual_shown = usual_examined = usual_clicks = rate = top_rate = 0.0
    evidence = peak = since_clicks = 0.0
    start = worst = 0  # the first minute since the evidence was reset, and the minute of its peak
    for now in range(len(minutes)):
        expected = min(rate * shown[now], top_rate * examined[now])
        evidence += (_SLOW_SHARE - _DEAD_SHARE) * expected
        evidence -= clicks[now] * np.log(_SLOW_SHARE / _DEAD_SHARE)
        since_clicks += clicks[now]
        if evidence > peak:
            peak, worst = evidence, now
        is_alarmed = peak >= _EVIDENCE
        is_over = evidence <= max(peak - _EVIDENCE, 0.0)
        has_lasted = is_alarmed and 0 < patience <= minutes[now] - minutes[start]
        is_normal = has_lasted and not is_over and since_clicks >= _LEAST_CLICKS
        if is_alarmed and (is_over or is_normal or now == len(minutes) - 1):
            stop = worst + 1 if is_over else now + 1
            for at in range(start, stop):
                missed[at] = min(rate * shown[at], top_rate * examined[at])
            if is_normal:
                usual_shown = usual_examined = usual_clicks = rate = top_rate = 0.0
            else:
                start = stop
        if is_over or is_normal:
            for at in range(start, now + 1):
                # A burst of clicks must not make the usual rate look like a collapse.
                usual = max(rate * shown[at], top_rate * examined[at])
                most = 2 * usual + 5 if usual_clicks >= _LEAST_CLICKS else np.inf
                decay = np.exp2((minutes[max(at - 1, 0)] - minutes[at]) / _HALF_LIFE_MINUTES)
                decay = decay if usual_clicks >= 4 * _LEAST_CLICKS else 1.0
                usual_shown = usual_shown * decay + shown[at]
                usual_examined = usual_examined * decay + examined[at]
                usual_clicks = usual_clicks * decay + min(clicks[at], most)
            least = max(usual_clicks - 2 * np.sqrt(usual_clicks), 0.0)
            rate, top_rate = least / max(usual_shown, 1.0), least / max(usual_examined, 1e-12)
            start, evidence, peak, since_clicks = now + 1, 0.0, 0.0, 0.0


def find_outages(
    minutes: Array, shown: Array, examined: Array, clicks: Array, until_us: int, patience_us: int
) -> tuple[ClickOutage, ...]:
    """From the totals of each minute that has impressions, in order."""
    shown, examined, clicks = (each.astype(np.float64) for each in (shown, examined, clicks))
    missed = np.full(len(minutes), np.nan)
    if clicks.any():
        first = int(np.argmax(clicks > 0))
        patience = -(-patience_us // MINUTE_US)
        _run_cusum(
            minutes[first:].copy(),
            shown[first:],
            examined[first:],
            clicks[first:],
            patience,
            missed[first:],
        )
        shares = (each[:first] / each[first:].sum() for each in (shown, examined))
        before = np.minimum(*shares) * clicks.sum()
        if before.sum() >= 2 * _EVIDENCE:
            missed[:first] = before
    elif shown.sum() >= _CLICKLESS_IMPRESSIONS:
        missed[:] = 0
    edges = np.flatnonzero(np.diff(~np.isnan(missed), prepend=False, append=False))
    # Clicks stop and resume in the middle of a minute, so each neighbour is left out too.
    return tuple(
        ClickOutage(
            int(minutes[start] - 1) * MINUTE_US,
            until_us if stop == len(minutes) else int(minutes[stop - 1] + 2) * MINUTE_US,
            int(shown[start:stop].sum()),
            int(clicks[start:stop].sum()),
            round(float(missed[start:stop].sum()), 1),
        )
        for start, stop in edges.reshape(-1, 2)
    )


def is_labelled(outages: tuple[ClickOutage, ...], times_us: Array) -> Array:
    begun = np.searchsorted([each.start_us for each in outages], times_us, side="right")
    ended = np.searchsorted(sorted(each.stop_us for each in outages), times_us, side="right")
    return begun == ended


class LabelWatch:
    """Works out the `Labels` as the watermark moves. The pipeline commits them."""

    def __init__(self, settings: Settings, labels: Labels) -> None:
        self._settings, self.labels = settings, labels
        self._watermark_us = 0
        self._counted = {IMPRESSIONS: 0, CLICKS: 0}
        self._minutes = pl.DataFrame(
            schema={"minute": pl.Int64, IMPRESSIONS: pl.Int64, _EXAMINED: float, CLICKS: pl.Int64}
        )

    def is_due(self, watermark_us: int) -> bool:
        """An update reads the log, so on a live stream it goes in steps, not at every commit."""
        step_us = min(self._settings.join.window.us // 4, _LONGEST_STEP_US)
        has_moved = abs(watermark_us - self._watermark_us) > step_us
        return watermark_us == END_OF_TIME_US or (watermark_us > 0 and has_moved)

    def update(self, log: Log, watermark_us: int) -> Labels:
        """Every click outage is judged afresh, so one whose clicks have turned up is gone."""
        settings, self._watermark_us = self._settings, watermark_us
        stops = {table: log.manifest.table(table).stop for table in self._counted}
        segments = log.manifest.table(IMPRESSIONS).segments
        end_us = max((segment.max_us + 1 for segment in segments), default=0)
        end_us = min(end_us, log.manifest.newest_us + 1)  # later rows are timestamp outliers
        closed_us = min(watermark_us - settings.join.window.us, end_us)
        if stops == self._counted and closed_us == self.labels.closed_us:
            return self.labels
        try:
            self._count(replace(log, checks_content=False), stops)  # at first, of the whole log
        except pl.exceptions.PolarsError, pl.exceptions.PanicException:
            self._count(log, stops)  # which names the damaged file
        # Minutes that are nearly closed are judged too, so an outage is known before it is learned.
        until_us = min(closed_us + min(settings.join.window.us // 4, _LOOKAHEAD_US), end_us)
        stop = until_us // MINUTE_US if until_us < end_us else -(-end_us // MINUTE_US)
        judged = self._minutes.filter(pl.col("minute") < stop, pl.col(IMPRESSIONS) > 0)
        minutes, shown, examined, clicks = (column.to_numpy() for column in judged)
        patience_us = settings.train.new_normal_after.us
        outages = find_outages(minutes, shown, examined, clicks, until_us, patience_us)
        self.labels = Labels(closed_us=closed_us, unlabelled=outages)
        return self.labels

    def _count(self, log: Log, stops: dict[str, int]) -> None:
        weighted = {IMPRESSIONS: [(1 / pl.col("position")).pow(2).sum().alias(_EXAMINED)]}
        added = [
            log.numbered(table, first, stops[table])
            .group_by(minute=pl.col("time_us") // MINUTE_US)
            .agg(pl.len().cast(pl.Int64).alias(table), *weighted.get(table, ()))
            for table, first in self._counted.items()
        ]
        both = pl.concat([self._minutes.lazy(), *added], how="diagonal")
        both = both.filter(pl.col("minute") >= log.manifest.start_us // MINUTE_US)
        self._minutes = both.group_by("minute").sum().sort("minute").collect(engine="streaming")
        self._counted = stops


def relabelled(log: Log, settings: Settings, closed_us: int) -> Labels:
    """The labels afresh, for a log whose rows or time have changed. No open window closes."""
    return LabelWatch(settings, Labels()).update(log, closed_us + settings.join.window.us)
