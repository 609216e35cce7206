"""Timestamps as people write them, to microseconds since 1970."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from clickloom_models.jit import Array

UNREADABLE = -(1 << 62)
AMBIGUOUS = UNREADABLE + 1

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Any date from 1973 to 5138 is below the first in seconds, the second in ms, the third in µs.
_UNIT_LIMITS = (10**11, 10**14, 10**17)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
# A spreadsheet's 1.77236E+12 has lost the time of day, so an exponent needs ten digits before it.
_NUMBER = re.compile(r"\d{1,19}(?:[.,]\d{1,12})?|\d\.\d{9,20}e\+?[01]?\d", re.ASCII)
_WRITTEN = re.compile(
    rf"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\ )?
    (?P<a>\d{{1,4}}|{_MONTH})(?P<separator>[-/.\ ])\ ?(?P<b>\d\d?|{_MONTH})[-/.,\ ]+(?P<c>\d{{1,4}})
    (?:(?:t|,?\ |\ at\ |:)(?P<hour>\d\d?):(?P<minute>\d\d)
       (?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?\ ?(?P<half>[ap]m)?
       \ ?(?P<utc>z|utc|gmt)?\ ?(?P<offset>[+-]\d\d(?::?\d\d)?)?(?:\ utc|\[[\w/+-]+\])?)?""",
    re.VERBOSE | re.ASCII,
)


class TimeReader:
    """`orders` gathers "dmy" and "mdy" from the dates that can be read in only one way."""

    def __init__(self, time_zone: str, date_order: str) -> None:
        self._zone = ZoneInfo(time_zone)
        self._date_order = date_order
        self.orders: set[str] = set()

    def read(self, texts: pl.Series) -> Array:
        """The usual forms are read a column at a time, and what they leave a value at a time."""
        times = np.full(len(texts), UNREADABLE)
        rows = np.arange(len(texts))
        if texts.null_count():
            rows, texts = rows[texts.is_not_null().to_numpy()], texts.drop_nulls()
        for read in (_whole_numbers, _zoned, self._unzoned, _seconds, self._one_by_one):
            if not len(rows):
                break
            times[rows] = found = read(texts)
            left = found == UNREADABLE
            rows = rows[left]
            if 0 < len(rows) < len(texts):
                texts = texts.filter(left)
        return times

    def _unzoned(self, texts: pl.Series) -> Array:
        spaced = texts.str.replace("T", " ", literal=True)
        local = spaced.str.to_datetime("%F %T%.f", time_unit="us", strict=False, cache=False)
        # Polars reads 03-04-26 as a date in the year 3.
        local = local.set((texts.str.find("-", literal=True) != 4).fill_null(True), None)
        zone = self._zone.key
        return _filled(local.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null"))

    def _one_by_one(self, texts: pl.Series) -> Array:
        values = texts.to_list()
        times = {text: self._one(text) for text in set(values)}
        return np.fromiter(map(times.__getitem__, values), np.int64, len(values))

    def _one(self, text: str) -> int:
        plain = " ".join(text.lower().split())
        if _NUMBER.fullmatch(plain):
            number = Decimal(plain.replace(",", "."))
            unit = sum(number >= limit for limit in _UNIT_LIMITS)
            return int(number.scaleb(6 - 3 * unit))
        try:
            if written := _WRITTEN.fullmatch(plain):
                date = self._date(*written.group("a", "b", "c", "separator"))
                if date is None:
                    return AMBIGUOUS
                text = "{:04}-{:02}-{:02}T".format(*date) + _clock(written)
            moment = datetime.fromisoformat(text)
        except ValueError:
            return UNREADABLE
        moment = moment if moment.tzinfo else moment.replace(tzinfo=self._zone)
        return (moment - _EPOCH) // timedelta(microseconds=1)

    def _date(self, a: str, b: str, c: str, separator: str) -> tuple[int, int, int] | None:
        first, second, third = (
            int(part) if part.isdigit() else _MONTHS.index(part[:3]) + 1 for part in (a, b, c)
        )
        if a.isdigit() and len(a) == 4:
            return first, second, third
        if len(c) not in (2, 4):
            raise ValueError("no year")
        if not (a.isdigit() and b.isdigit()):
            order = "dmy" if a.isdigit() else "mdy"
        elif self._date_order == "ymd" and len(c) == 2:
            return 2000 + first, second, third
        elif self._date_order in ("dmy", "mdy"):
            order = self._date_order
        elif separator == ".":
            # Dates with dots have the day first. If this one cannot, it is ambiguous.
            if first <= 12 < second:
                return None
            order = "dmy"
        elif len(c) == 2 and second <= 12:  # 26/03/14 may begin with its year
            return None
        elif min(first, second) <= 12 < max(first, second):
            order = "dmy" if first > 12 else "mdy"
            self.orders.add(order)
        elif first == second or first > 12:
            order = "dmy"
        else:
            return None
        year = third if len(c) == 4 else 2000 + third
        return (year, second, first) if order == "dmy" else (year, first, second)


def _clock(written: re.Match[str]) -> str:
    hour = int(written["hour"] or 0)
    if written["half"]:
        if hour > 12:
            raise ValueError("not a 12-hour time")
        hour = hour % 12 + (12 if written["half"] == "pm" else 0)
    zone = written["offset"] or ("Z" if written["utc"] else "")
    minute, second = written["minute"] or "00", written["second"] or "00"
    return f"{hour:02}:{minute}:{second}.{written['fraction'] or 0}{zone}"


def _filled(times: pl.Series) -> Array:
    numbers = times.to_physical()
    return (numbers.fill_null(UNREADABLE) if numbers.null_count() else numbers).to_numpy()


def _whole_numbers(texts: pl.Series) -> Array:
    numbers = texts.cast(pl.Int64, strict=False)
    if numbers.null_count() == len(numbers):
        return np.full(len(numbers), UNREADABLE)
    values = _filled(numbers)
    unit = np.searchsorted(_UNIT_LIMITS, values, side="right")
    times = np.where(unit == 3, values // 1000, values * np.array([10**6, 10**3, 1, 0])[unit])
    return np.where(values < 0, UNREADABLE, times)


def _zoned(texts: pl.Series) -> Array:
    return _filled(
        texts.str.to_datetime("%+", time_unit="us", time_zone="UTC", strict=False, cache=False)
    )


def _seconds(texts: pl.Series) -> Array:
    """Unix time with a fraction. A float keeps microseconds apart until the year 2106."""
    plain = texts.str.contains(r"^[0-9]{9,10}\.[0-9]+$")
    seconds = texts.cast(pl.Float64, strict=False).set(~plain, None)
    return _filled((seconds * 1e6).round().cast(pl.Int64))
