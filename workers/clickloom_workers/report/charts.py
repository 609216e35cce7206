"""The report's charts."""

from collections.abc import Sequence
from math import log10

import numpy as np
import polars as pl

from clickloom_featurestore.labels import Labels
from clickloom_models.jit import Array
from clickloom_models.metrics import Interval
from clickloom_models.units import Duration
from clickloom_workers.report.plot import Axis, Plot, round_axis, time_axis
from clickloom_workers.report.quality import Reliability, Roc
from clickloom_workers.report.traffic import Timeline
from clickloom_workers.runtime.display import moment
from clickloom_workers.training.health import LiveQuality

_WIDE, _HALF = 1104, 526
_DELAY_TICKS = {1: "1s", 10: "10s", 60: "1m", 600: "10m", 3600: "1h", 86_400: "1d"}
_GROUPS = 10


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _count(number: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.3g}{letter}"
    return f"{number:.3g}"


def traffic(timeline: Timeline, labels: Labels) -> list[Plot]:
    """Impressions, and below them the click rate."""
    starts_us, step_us, shown = timeline.starts_us, timeline.step_us, timeline.impressions
    x = time_axis(int(starts_us[0]), int(starts_us[-1]) + step_us, 10)
    y = round_axis(0, shown.max(), _count, f"Impressions per {timeline.step}")
    bars = Plot(x._replace(ticks={}), y, _WIDE, 160)
    known = (shown > 0) & (starts_us < labels.closed_us)
    rates = np.where(known, timeline.clicks / np.maximum(shown, 1), np.nan)
    y = round_axis(0, rates[known].max(initial=0), _percent, "Click rate")
    line = Plot(x, y, _WIDE, 130)
    for plot in (bars, line):
        for outage in labels.unlabelled:
            span, tip = (outage.start_us, outage.stop_us), "Clicks are missing here"
            plot.box(span, (plot.y.low, plot.y.high), "outage", tip)
    for start_us, count, clicks in zip(starts_us, shown, timeline.clicks, strict=True):
        tip = f"{moment(start_us)}: {count:,.0f} impressions, {clicks:,.0f} clicks"
        bars.box((start_us + 0.1 * step_us, start_us + 0.9 * step_us), (0, count), "first", tip)
    line.line(starts_us + step_us / 2, rates, "second")
    return [bars, line]


def delays(delays_s: Array, window: Duration) -> Plot:
    """On a log scale. The first bar includes all shorter delays."""
    end = log10(max(window.us / 1e6, 2))
    edges = np.linspace(-0.3, end, 29)
    counts, _ = np.histogram(np.log10(np.clip(delays_s, 0.51, 0.999 * 10**end)), edges)
    shares = counts / len(delays_s)
    ticks = {log10(at): text for at, text in _DELAY_TICKS.items() if log10(at) <= end}
    y = round_axis(0, shares.max(), _percent, "Share of clicks")
    plot = Plot(Axis(edges[0], end + 0.1, ticks, "Time from impression to click"), y, _HALF, 230)
    for low, high, share in zip(edges, edges[1:], shares, strict=False):
        tip = f"{10**low:,.1f} to {10**high:,.1f} s: {_percent(share)}"
        plot.box((low + 0.008, high - 0.008), (0, share), "first", tip)
    plot.line((end, end), (0, y.high), "second dashed")
    plot.label(end, y.high, f"join.window {window}", "end", "second")
    return plot


def positions(rows: pl.DataFrame) -> Plot:
    at, rates = rows["position"].to_list(), (rows["clicks"] / rows["impressions"]).to_list()
    x = Axis(0.4, max(at) + 0.6, {each: str(each) for each in at}, "Position")
    plot = Plot(x, round_axis(0, 1.08 * max(rates), _percent, "Click rate"), _HALF, 230)
    for position, rate, shown in zip(at, rates, rows["impressions"], strict=True):
        plot.box((position - 0.32, position + 0.32), (0, rate), "first", f"{shown:,} impressions")
        plot.label(position, rate, f"{rate:.1%}", "middle", "strong")
    return plot


def calibration(bins: Reliability) -> Plot:
    highest = min(max(bins.predicted.max(), (bins.observed + bins.margins).max()), 1)
    x = round_axis(0, highest, _percent, "Predicted click rate")
    plot = Plot(x, x._replace(title="Observed, with 95% intervals"))
    plot.line((0, x.high), (0, x.high), "guide dashed")
    for predicted, observed, margin in zip(
        bins.predicted, bins.observed, bins.margins, strict=True
    ):
        plot.line((predicted, predicted), (observed - margin, observed + margin), "first thin")
        tip = f"Predicted {predicted:.2%}, observed {observed:.2%}"
        plot.dot(predicted, observed, "first", tip)
    return plot


def roc(curves: dict[str, Roc]) -> Plot:
    x = round_axis(0, 1, _percent, "Unclicked impressions passed")
    plot = Plot(x, x._replace(title="Clicks caught"))
    plot.line((0, 1), (0, 1), "guide dashed")
    for (name, curve), kind, y in zip(
        curves.items(), ("first", "second"), (0.11, 0.01), strict=False
    ):
        plot.line(curve.false_positives, curve.true_positives, kind)
        plot.label(1, y, f"{name}: AUC {curve.auc:.3f}", "end", kind)
    return plot


def gains(by_group: dict[str, Interval]) -> Plot:
    rows = {-at: item for at, item in enumerate(list(by_group.items())[:_GROUPS])}
    ends = [end for _, gain in rows.values() for end in (0, gain.low, gain.high)]
    x = round_axis(min(ends), max(ends), "{:.3g}%".format, "Reduction in 1 - AUC")
    y = Axis(
        0.5 - len(rows), 0.5, {at: name.removesuffix("_stats") for at, (name, _) in rows.items()}
    )
    plot = Plot(x, y, left=124)
    for at, (_, gain) in rows.items():
        tip = f"{gain.estimate:.2f}% ({gain.low:.2f} to {gain.high:.2f})"
        plot.box((0, gain.estimate), (at - 0.3, at + 0.3), "first", tip)
        plot.line((gain.low, gain.high), (at, at), "ink thin")
    return plot


def live_scores(scores: Sequence[LiveQuality], measure: str, title: str) -> Plot | None:
    """One line for each model version."""
    known = [(each, value) for each in scores if (value := getattr(each, measure)) is not None]
    if len(known) < 2:
        return None
    values = [value for _, value in known]
    x = time_axis(known[0][0].start_us, known[-1][0].stop_us, 6)
    y = round_axis(min(values) - 0.02, max(values) + 0.02, "{:.2f}".format, title)
    plot = Plot(x, y, _HALF, 170)
    for version in {each.version for each, _ in known}:
        own = [value if each.version == version else np.nan for each, value in known]
        plot.line([each.stop_us for each, _ in known], own, "first")
    for each, value in known:
        plot.dot(each.stop_us, value, "first", f"Model {each.version}: {value:.3f}")
    return plot
