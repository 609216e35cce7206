"""Timestamps as people write them, to microseconds since 1970."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from clickloom_featurestore.settings.input import InputSettings
from clickloom_models.jit import Array

UNREADABLE = -(1 << 62)
AMBIGUOUS = UNREADABLE + 1
# Read as Unix time, 202603011000 and a timestamp that has lost a digit are in the 1970s.
YEAR_1990_US = 631_152_000_000_000
YEAR_2100_US = 4_102_444_800_000_000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Any date from 1973 to 5138 is below the first in seconds, the second in ms, the third in µs.
_UNIT_LIMITS = (10**11, 10**14, 10**17)
# A spreadsheet's 1.77236E+12 has lost the time of day. Java's 1.77236E9, with no sign, has not.
_NUMBER = re.compile(r"\d{1,19}([.,]\d{1,12})?|\d\.(\d{1,20}E|\d{7,20}[eE]\+?)[01]?\d", re.ASCII)
_PARTS = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>.{4,30}?)"
    r"(?:(?:t|:|,? (?:at |@ )?)(?P<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?) ?"
    r"(?:(?:utc|gmt)?(?P<offset>[+-]\d\d(?::?\d\d)?)(?:[ \[].*?)?"
    r"|(?P<zone>z|utc|gmt|\w+/[\w/+-]+))?(?P<year> \d{4})?)?",
    re.IGNORECASE,
)
_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d")
_ORDERS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
_COMPACT = {8: "%Y%m%d", 14: "%Y%m%d%H%M%S"}


class TimeReader:
    def __init__(self, settings: InputSettings) -> None:
        self._zone, self._date_order = ZoneInfo(settings.time_zone), settings.date_order
        self._formats = settings.time_formats
        self._date = lru_cache(4096)(self._read_date)
        self._orders: set[Any] = set()

    def read(self, texts: pl.Series) -> Array:
        """The usual forms are read a column at a time, and what they leave a value at a time."""
        times = np.full(len(texts), UNREADABLE)
        rows = np.flatnonzero(texts.is_not_null().to_numpy())
        usual = (_zoned,) if self._formats else (_unix, _zoned, self._unzoned)
        for read in (*usual, self._one_by_one):
            if len(rows):
                times[rows] = found = read(texts if len(rows) == len(texts) else texts[rows])
                rows = rows[found == UNREADABLE]
        return times

    def learn_order(self, columns: Iterable[pl.Series]) -> None:
        """Adopt the order of day and month, if the dates that show one all agree."""
        for texts in columns:
            self.read(texts.unique())
        if len(self._orders) == 1:
            (self._date_order,) = self._orders
            self._date.cache_clear()

    def _unzoned(self, texts: pl.Series) -> Array:
        spaced = texts.str.replace("T", " ", literal=True)
        local = spaced.str.to_datetime("%F %T%.f", time_unit="us", strict=False, cache=False)
        zone = self._zone.key
        return _plausible(
            local.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
        )

    def _one_by_one(self, texts: pl.Series) -> Array:
        values = texts.to_list()
        times = {text: self._one(text) for text in set(values)}
        return np.fromiter(map(times.__getitem__, values), np.int64, len(values))

    def _one(self, text: str) -> int:
        compact = [_COMPACT[len(text)]] if text.isdigit() and len(text) in _COMPACT else []
        for form in (*self._formats, *compact):
            with suppress(ValueError):
                return self._microseconds(datetime.strptime(text, form))
        if _NUMBER.fullmatch(text):
            number = Decimal(text.replace(",", "."))
            unit = sum(number >= limit for limit in _UNIT_LIMITS)
            return int(number.scaleb(6 - 3 * unit))
        with suppress(ValueError):
            return self._microseconds(datetime.fromisoformat(text))
        with suppress(ValueError, KeyError, OSError):
            if parts := _PARTS.fullmatch(" ".join(text[:200].split())):
                if (day := self._date(parts["date"] + (parts["year"] or ""))) is None:
                    return AMBIGUOUS
                moment = datetime.fromisoformat(
                    f"{day}T{_clock(parts['clock'])}{parts['offset'] or ''}"
                )
                if zone := parts["zone"]:
                    moment = moment.replace(tzinfo=ZoneInfo(zone) if "/" in zone else UTC)
                return self._microseconds(moment)
        return UNREADABLE

    def _microseconds(self, moment: datetime) -> int:
        moment = moment if moment.tzinfo else moment.replace(tzinfo=self._zone)
        return (moment - _EPOCH) // timedelta(microseconds=1)

    def _read_date(self, text: str) -> date | None:
        """None if it has more than one reading."""
        readings, spaced = {}, re.sub(r"(?i)[-/., ]+|(?<=sep)t\b", " ", text)
        for order, forms in ({"": _DATES} | _ORDERS).items():
            for form in forms:
                with suppress(ValueError):
                    readings[order] = date.strptime(spaced, form)
        if not readings:
            raise ValueError("no date")
        if "" in readings or self._date_order in readings:
            return readings.get("") or readings[self._date_order]
        if self._date_order in ("dmy", "mdy"):
            raise ValueError("no date in that order")
        if "." in text:  # such a date has its day first
            return readings.get("dmy")
        self._orders.update(readings if len(readings) == 1 else ())
        return next(iter(readings.values())) if len(set(readings.values())) == 1 else None


def _clock(text: str | None) -> str:
    hour, _, rest = (text or "0:00").lower().partition(":")
    if rest.endswith("m") and int(hour) <= 12:
        hour, rest = str(int(hour) % 12 + 12 * rest.endswith("pm")), rest[:-2].strip()
    return f"{hour:0>2}:{rest}"


def _plausible(times: pl.Series) -> Array:
    """The others are left to the next reader: Polars takes 03-04-26 for a date in the year 3."""
    numbers = times.to_physical().fill_null(UNREADABLE).to_numpy()
    return np.where((numbers >= YEAR_1990_US) & (numbers < YEAR_2100_US), numbers, UNREADABLE)


def _zoned(texts: pl.Series) -> Array:
    times = texts.str.to_datetime("%+", time_unit="us", time_zone="UTC", strict=False, cache=False)
    return _plausible(times)


def _unix(texts: pl.Series) -> Array:
    values = texts.cast(pl.Int64, strict=False).fill_null(0).to_numpy()
    unit = np.searchsorted(_UNIT_LIMITS, values, side="right")
    times = np.where(unit == 3, values // 1000, values * np.array([10**6, 10**3, 1, 0])[unit])
    return _plausible(pl.Series(np.where(values < 0, 0, times)))
