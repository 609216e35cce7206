"""Records to events: what each one is, whether it is complete, and its identity."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from clickloom_featurestore.settings.families import AD_FIELDS
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.hashing import combine_each
from clickloom_models.jit import Array
from clickloom_workers.events.batch import REJECT_SCHEMA, Kind, event_schema, text_bytes
from clickloom_workers.events.faults import Fault, Faults, quoted
from clickloom_workers.events.layouts import Layout, normalize_name
from clickloom_workers.events.limits import MAX_ADS, MAX_EVENT_BYTES, MAX_POSITION, MAX_TEXT_BYTES
from clickloom_workers.events.records import Columns, Records
from clickloom_workers.events.texts import coded, given, hashes, tidy
from clickloom_workers.events.times import AMBIGUOUS, UNREADABLE, TimeReader

AMBIGUOUS_DATE = "ambiguous date"
POSITION_ZERO = "position 0"

_REQUEST, _UNTYPED, _IGNORED = 3, 4, 5
_CODES = {"ad": Kind.AD, "impression": Kind.IMPRESSION, "click": Kind.CLICK, "request": _REQUEST}
_MISSING, _BAD = -1, -2
# Read as Unix time, 202603011000 and a timestamp that has lost a digit are in the 1970s.
_YEAR_1990_US = 631_152_000_000_000
_YEAR_2100_US = 4_102_444_800_000_000
_MAX_AD_AHEAD_US = 3_600_000_000
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y"), 1),
    **dict.fromkeys(("false", "f", "no", "n"), 0),
}
_CLICK_FIELDS = ("impression_id", "request_id", "ad_id")
_NOT_INHERITED = ("impression_id", "ad_id", "position", "clicked")


@dataclass(frozen=True, slots=True)
class Decoded:
    """`events` has two more columns: `record`, its number, and `ordinal`, its place in a request.

    A record with any fault gives no events.
    """

    events: pl.DataFrame
    faults: Faults
    ignored: Array
    # Whether any record had no type, so that its kind was inferred.
    has_untyped: bool


class _Rows:
    """Columns with a row for each future event, and the faults found in their records."""

    def __init__(self, columns: Columns, numbers: Array, faults: Faults) -> None:
        self.columns, self.numbers, self.faults = columns, numbers, faults
        self.size = len(numbers)
        self.ordinals = np.zeros(self.size, np.int64)

    def has(self, *names: str) -> Array:
        """The rows that have any of these fields."""
        found = np.zeros(self.size, np.bool_)
        for name in names:
            if name in self.columns:
                found |= given(self.columns[name], self.size)
        return found

    def reject(self, rows: Array, cause: str, detail: str, field: str | None = None) -> None:
        for row in np.flatnonzero(rows).tolist() if rows.any() else ():
            self.reject_row(row, cause, detail, field)

    def reject_row(self, row: int, cause: str, detail: str, field: str | None) -> None:
        """With `field`, the message starts with that field's value."""
        where = f"in ad {self.ordinals[row]}, " if self.ordinals[row] else ""
        value = f"{field} is {quoted(self.columns[field][row])}, " if field else ""
        self.faults.setdefault(int(self.numbers[row]), Fault(cause, where + value + detail))


class Decoder:
    """Each record is judged by its own fields alone, so that batching changes nothing."""

    def __init__(self, settings: Settings, layout: Layout, date_order: str | None = None) -> None:
        self._layout = layout
        self._attributes = settings.attributes
        self._schema = event_schema(settings.attributes)
        self._no_text = pl.Series(dtype=pl.String)
        self._click_delay_us = min(settings.input.click_delay.us, settings.join.window.us)
        self.times = TimeReader(settings.input.time_zone, date_order or settings.input.date_order)

    def decode(
        self,
        records: Records,
        identify: Callable[[Array], Iterable[str]],
        default_kind: Kind | None,
        *,
        labelled: bool = False,
    ) -> Decoded:
        """`identify` names the labelled records that have no id, given their numbers.

        In a `labelled` table, an empty `clicked` means no.
        """
        rows = _Rows(dict(records.columns), records.numbers, dict(records.faults))
        kinds = coded(rows.columns.pop("type", None), rows.size, self._type_code, _UNTYPED)
        self._tidy(rows.columns, rows.numbers, kinds != _IGNORED, rows.faults)
        counts = np.full(rows.size, -1) if records.ad_counts is None else records.ad_counts
        kinds[(counts >= 0) & ((kinds == _UNTYPED) | (kinds == Kind.IMPRESSION))] = _REQUEST
        if (untyped := kinds == _UNTYPED).any():
            kinds = np.where(untyped, self._infer(rows, default_kind), kinds)
        kinds[(kinds == _REQUEST) & (counts == 0)] = _IGNORED
        ignored = rows.numbers[kinds == _IGNORED]
        for number in ignored.tolist() if rows.faults else ():
            rows.faults.pop(number, None)
        if (kinds == _REQUEST).any():
            rows, kinds = self._spread_requests(rows, kinds, counts, dict(records.ads))

        self._limit_text(rows, kinds)
        times = self._times(rows, kinds)
        positions = self._positions(rows, kinds)
        labels = self._labels(rows, kinds, labelled)
        self._identify(rows, kinds, labels, identify)
        events = self._events(rows, kinds, times, positions, labels)
        return Decoded(events, rows.faults, ignored, bool(untyped.any()))

    def _type_code(self, text: str) -> int:
        name = normalize_name(text)
        return _CODES.get(self._layout.types.get(name, ""), _IGNORED) if name else _UNTYPED

    def _tidy(self, columns: Columns, numbers: Array, wanted: Array, faults: Faults) -> None:
        for name, column in columns.items():
            columns[name], too_long, nested, rounded = tidy(
                column, may_be_list=name in self._attributes, is_id=name.endswith("_id")
            )
            for rows, fault in ((too_long, _too_long), (nested, _nested), (rounded, _rounded)):
                for row in rows:
                    if wanted[row]:
                        faults.setdefault(int(numbers[row]), fault(name, column[row]))

    def _infer(self, rows: _Rows, default_kind: Kind | None) -> Array | int:
        if self._layout.needs_type:
            return _IGNORED
        if default_kind is not None:
            return np.where(rows.has("clicked"), Kind.IMPRESSION, default_kind)
        # An impression that has lost its position must be rejected, not taken for a click.
        shown = rows.has("position", "clicked", "query")
        described, identified = rows.has(*AD_FIELDS), rows.has("impression_id", "request_id")
        kinds = np.full(rows.size, Kind.IMPRESSION)
        kinds[~shown & ~described & identified] = Kind.CLICK
        kinds[~shown & described & ~identified & ~rows.has("user_id")] = Kind.AD
        return kinds

    def _spread_requests(
        self, rows: _Rows, kinds: Array, counts: Array, ads: Columns
    ) -> tuple[_Rows, Array]:
        """Give each ad of a request a row, which has the request's fields where it has none."""
        requests = kinds == _REQUEST
        rows.reject(requests & (counts < 0), "no ads", _lacks("ads", "list of ads"))
        too_many = f"the request has more than the limit of {MAX_ADS} ads. Split it."
        rows.reject(requests & (counts > MAX_ADS), "too many ads", too_many)
        counts = np.maximum(counts, 0)
        owners = np.repeat(np.arange(rows.size), counts)
        self._tidy(ads, rows.numbers[owners], requests[owners], rows.faults)

        repeats = np.where(requests, np.where(counts > MAX_ADS, 0, counts), 1)
        source = np.repeat(np.arange(rows.size), repeats)
        within = np.arange(len(source)) - (np.cumsum(repeats) - repeats)[source]
        is_ad = pl.Series(requests[source])
        ad_rows = pl.Series((np.cumsum(counts) - counts)[source] + within).set(~is_ad, None)
        own = pl.DataFrame(ads).select(pl.all().gather(ad_rows)).to_dict() if ads else {}
        columns = pl.DataFrame(rows.columns)[source].to_dict() if rows.columns else {}
        for name in _NOT_INHERITED:
            if name in columns:
                columns[name] = columns[name].set(is_ad, None)
        for name, column in own.items():
            inherited = columns.get(name)
            columns[name] = column if inherited is None else column.fill_null(inherited)
        spread = _Rows(columns, rows.numbers[source], rows.faults)
        spread.ordinals = np.where(requests[source], within + 1, 0)
        return spread, np.where(requests, Kind.IMPRESSION, kinds)[source]

    def _limit_text(self, rows: _Rows, kinds: Array) -> None:
        if len(rows.columns) * MAX_TEXT_BYTES > MAX_EVENT_BYTES:
            over = text_bytes(pl.DataFrame(rows.columns)) > MAX_EVENT_BYTES
            detail = (
                f"its fields hold more than the limit of {MAX_EVENT_BYTES >> 10} KiB. Cut them."
            )
            rows.reject(over & (kinds != _IGNORED), "text too long", detail)

    def _times(self, rows: _Rows, kinds: Array) -> Array:
        dated = rows.has("timestamp")
        timed = (kinds == Kind.IMPRESSION) | (kinds == Kind.CLICK)
        rows.reject(timed & ~dated, "no timestamp", _lacks("timestamp"))
        if "timestamp" not in rows.columns:
            return np.zeros(rows.size, np.int64)
        times = self.times.read(rows.columns["timestamp"])
        # Only an ad is refused for a future date, since the catalogue would serve it at once.
        early = (kinds == Kind.AD) & (times > time.time_ns() // 1000 + _MAX_AD_AHEAD_US)
        dated &= kinds != _IGNORED
        wrong = dated & ((times < _YEAR_1990_US) | (times >= _YEAR_2100_US) | early)
        for row in np.flatnonzero(wrong).tolist():
            rows.reject_row(row, *_time_fault(times[row]), "timestamp")
        return np.where(dated, times, 0)

    def _positions(self, rows: _Rows, kinds: Array) -> Array:
        shown, first = kinds == Kind.IMPRESSION, self._layout.first_position
        written = coded(rows.columns.get("position"), rows.size, _position, _MISSING)
        missing = written == _MISSING
        rows.reject(shown & missing & (rows.ordinals == 0), "no position", _lacks("position"))
        expected = _expected(f"a whole number from {first} to {MAX_POSITION}", "position")
        rows.reject(shown & (written == _BAD), "bad position", expected, "position")
        advice = "but the top is 1. If yours count from 0, set input.first_position = 0."
        rows.reject(shown & (written == 0) & (first == 1), POSITION_ZERO, advice, "position")
        return np.where(shown, np.where(missing, rows.ordinals, written + 1 - first), 0)

    def _labels(self, rows: _Rows, kinds: Array, labelled: bool) -> Array:
        labels = coded(rows.columns.get("clicked"), rows.size, _flag, 0 if labelled else _MISSING)
        labels[kinds != Kind.IMPRESSION] = _MISSING
        expected = _expected("1 or 0, true or false, yes or no", "clicked")
        rows.reject(labels == _BAD, "bad clicked", expected, "clicked")
        return labels

    def _identify(
        self, rows: _Rows, kinds: Array, labels: Array, identify: Callable[[Array], Iterable[str]]
    ) -> None:
        has_ad = rows.has("ad_id")
        rows.reject(~has_ad & (kinds <= Kind.IMPRESSION), "no ad_id", _lacks("ad_id"))
        unnamed = ~rows.has("impression_id") & ~(has_ad & rows.has("request_id"))
        unnamed &= (kinds == Kind.IMPRESSION) | (kinds == Kind.CLICK)
        if not unnamed.any():
            return
        # A request may mark only the ads that were clicked.
        to_name = unnamed & np.isin(rows.numbers, rows.numbers[labels >= 0])
        rows.reject(
            unnamed & ~to_name,
            "no identity",
            "there is no impression_id, nor a request_id with an ad_id. Map yours with "
            "input.fields, or input.fields.clicked for a table of labelled impressions.",
        )
        if to_name.any():
            names = pl.Series(identify(rows.numbers[to_name]), dtype=pl.String)
            if (ordinals := rows.ordinals[to_name]).any():
                numbered = names + "/" + pl.Series(ordinals).cast(pl.String)
                names = numbered.zip_with(pl.Series(ordinals > 0), names)
            ids = rows.columns.get("impression_id", self._no_text.clear(rows.size))
            rows.columns["impression_id"] = ids.clone().scatter(np.flatnonzero(to_name), names)

    def _events(
        self, rows: _Rows, kinds: Array, times: Array, positions: Array, labels: Array
    ) -> pl.DataFrame:
        kept = kinds != _IGNORED
        if rows.faults:
            kept &= ~np.isin(rows.numbers, list(rows.faults))
        source = np.flatnonzero(kept)
        clicked = np.flatnonzero(kept & (labels == 1))
        kinds = np.concatenate([kinds[source], np.full(len(clicked), Kind.CLICK)])
        times = np.concatenate([times[source], times[clicked] + self._click_delay_us])
        source = np.concatenate([source, clicked])
        is_ad, is_click = kinds == Kind.AD, kinds == Kind.CLICK

        ids, requests, ads = (hashes(rows.columns.get(name), rows.size) for name in _CLICK_FIELDS)
        columns = {
            "kind": kinds.astype(np.uint8),
            "time_us": times,
            "id": ids[source] * ~is_ad,
            "pair": combine_each(requests, ads)[source] * ~is_ad,
            "position": (positions[source] * ~is_click).astype(np.int32),
        }
        texts = {
            name: column
            for name, column in rows.columns.items()
            if name in self._schema and name != "position"
        }
        if texts and not (kept.all() and len(source) == rows.size):
            texts = pl.DataFrame(texts)[source].to_dict()
        nothing = self._no_text.clear(len(source))
        for name, column in texts.items():
            foreign = is_click & (name not in _CLICK_FIELDS)
            foreign |= is_ad & (name != "ad_id" and name not in AD_FIELDS)
            if foreign.any() and (foreign & given(column, len(source))).any():
                texts[name] = nothing.zip_with(pl.Series(foreign), column)
        return pl.DataFrame(
            {
                **dict.fromkeys(self._schema, nothing),
                **columns,
                **texts,
                "record": rows.numbers[source],
                "ordinal": rows.ordinals[source],
            }
        )


def rejects_of(
    faults: Faults, place: Callable[[int], str], raw: Callable[[int], bytes]
) -> pl.DataFrame:
    """Their `key` is null, for a Kafka source to fill in."""
    rows = [
        (where, fault.cause, f"{where}: {fault.detail}", raw(number), None)
        for number, fault in sorted(faults.items())
        for where in [place(number)]
    ]
    return pl.DataFrame(rows, schema=REJECT_SCHEMA, orient="row") if rows else _NO_REJECTS


_NO_REJECTS = pl.DataFrame(schema=REJECT_SCHEMA)


def _time_fault(time_us: int) -> Fault:
    clock = "Check the clock that stamped it"
    if time_us == UNREADABLE:
        return Fault("bad timestamp", _expected("ISO 8601 or Unix time", "timestamp"))
    if time_us == AMBIGUOUS:
        advice = 'Set input.date_order: "dmy", "mdy" or "ymd".'
        return Fault(AMBIGUOUS_DATE, f"which has more than one reading. {advice}")
    if time_us < _YEAR_1990_US:
        return Fault("timestamp before 1990", f"which is before 1990. {clock}.")
    if time_us >= _YEAR_2100_US:
        return Fault("timestamp after 2099", f"which is after 2099. {clock}.")
    return Fault("ad dated in the future", f"over an hour from now. {clock}, and input.time_zone.")


def _too_long(field: str, _: str) -> Fault:
    detail = f"{field} is longer than the limit of {MAX_TEXT_BYTES >> 10} KiB. Cut it."
    return Fault("text too long", detail)


def _nested(field: str, value: str) -> Fault:
    advice = f'Name a part of it with input.fields.{field}, as in "item.sku".'
    return Fault("id is a list or object", f"{field} is {quoted(value)}, not one id. {advice}")


def _rounded(field: str, value: str) -> Fault:
    advice = "Export it again, with that column as text."
    return Fault("id has lost digits", f"{field} is {quoted(value)}, a rounded number. {advice}")


def _lacks(field: str, what: str | None = None) -> str:
    return f"there is no {what or field}. If it has another name, set input.fields.{field}."


def _expected(what: str, field: str) -> str:
    return f"expected {what}. Map another column with input.fields.{field}."


def _whole(text: str, largest: int) -> int:
    """Also as a spreadsheet writes one: 2.0, 2,0 or 2E+00."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return _BAD
    return int(number) if number.is_integer() and 0 <= number <= largest else _BAD


def _position(text: str) -> int:
    return _whole(text, MAX_POSITION)


def _flag(text: str) -> int:
    return _FLAGS[text.lower()] if text.lower() in _FLAGS else _whole(text, 1)
