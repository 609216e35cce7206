"""A chart's geometry: from data to the coordinates that the template draws as SVG."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import ceil, floor, isfinite, log10
from typing import Any, NamedTuple

_Numbers = Iterable[float]
_TIME_STEPS_S = (60, 300, 900, 1800, *(3600 * hours for hours in (1, 3, 6, 12, 24, 48, 96, 168)))


class Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]
    title: str = ""

    def share(self, value: float) -> float:
        return min(max((value - self.low) / (self.high - self.low), 0), 1)


def round_axis(low: float, high: float, label: Callable[[float], str], title: str = "") -> Axis:
    """Covers the range in about four round steps."""
    high = high if high > low else low + 1
    unit = 10 ** floor(log10((high - low) / 5))
    step = next(unit * each for each in (1, 2, 5, 10, 20) if high - low <= 5 * unit * each)
    ticks = [step * each for each in range(floor(low / step), ceil(high / step) + 1)]
    return Axis(ticks[0], ticks[-1], {tick: label(tick) for tick in ticks}, title)


def time_axis(start_us: int, stop_us: int, most_ticks: int) -> Axis:
    span_s = (stop_us - start_us) / 1e6
    fitting = (each for each in _TIME_STEPS_S if span_s <= each * most_ticks)
    step_s = next(fitting, ceil(span_s / most_ticks / 86_400) * 86_400)
    ticks = {}
    for tick_s in range(ceil(start_us / 1e6 / step_s) * step_s, stop_us // 10**6 + 1, step_s):
        pattern = "%H:%M" if tick_s % 86_400 else "%b %d"
        ticks[tick_s * 1e6] = datetime.fromtimestamp(tick_s, UTC).strftime(pattern)
    return Axis(start_us, stop_us, ticks)


class Shape(NamedTuple):
    tag: str
    attributes: dict[str, Any]
    text: str = ""  # the content of a <text>, or the tooltip of any other shape


@dataclass
class Plot:
    """Each `kind` is a class in the style sheet."""

    x: Axis
    y: Axis
    width: int = 340
    height: int = 250
    left: int = 46
    shapes: list[Shape] = field(default_factory=list)

    def __post_init__(self) -> None:
        x, y = self.x, self.y
        for tick, label in y.ticks.items():
            self.line((x.low, x.high), (tick, tick), "grid")
            self._text(self.left - 8, self._y(tick) + 4, label, "end")
        for tick, label in x.ticks.items():
            self._text(self._x(tick), self._y(y.low) + 17, label, "middle")
        self._text(self._x((x.low + x.high) / 2), self.height - 3, x.title, "middle")
        self._text(0, 10, y.title, "start")

    def line(self, xs: _Numbers, ys: _Numbers, kind: str) -> None:
        """The line has a gap where a value is NaN."""
        path, pen = [], "M"
        for x, y in zip(xs, ys, strict=True):
            if isfinite(y):
                path.append(f"{pen}{self._x(x)} {self._y(y)}" + "h0" * (pen == "M"))
            pen = "L" if isfinite(y) else "M"
        self.shapes.append(Shape("path", {"class": f"line {kind}", "d": "".join(path)}))

    def box(self, xs: _Numbers, ys: _Numbers, kind: str, tip: str = "") -> None:
        (left, right), (top, bottom) = sorted(map(self._x, xs)), sorted(map(self._y, ys))
        size = {"width": round(right - left, 1), "height": round(bottom - top, 1), "rx": 1.5}
        self.shapes.append(Shape("rect", {"class": kind, "x": left, "y": top, **size}, tip))

    def dot(self, x: float, y: float, kind: str, tip: str = "") -> None:
        place = {"cx": self._x(x), "cy": self._y(y), "r": 4}
        self.shapes.append(Shape("circle", {"class": f"dot {kind}", **place}, tip))

    def label(self, x: float, y: float, text: str, anchor: str, kind: str = "") -> None:
        self._text(self._x(x), self._y(y) - 6, text, anchor, kind)

    def _text(self, x: float, y: float, text: str, anchor: str, kind: str = "") -> None:
        if text:
            place = {"x": round(x, 1), "y": round(y, 1), "text-anchor": anchor}
            self.shapes.append(Shape("text", {"class": kind or None, **place}, text))

    def _x(self, value: float) -> float:
        return round(self.left + self.x.share(value) * (self.width - self.left - 18), 1)

    def _y(self, value: float) -> float:
        bottom = self.height - (38 if self.x.title else 22)
        return round(bottom - self.y.share(value) * (bottom - (26 if self.y.title else 6)), 1)
