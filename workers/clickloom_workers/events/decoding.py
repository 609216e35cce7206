"""Records to events: what each one is, whether it is complete, and its identity."""

import re
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from clickloom_featurestore.settings.families import AD_FIELDS
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.hashing import combine_each
from clickloom_models.jit import Array
from clickloom_workers.events import limits
from clickloom_workers.events.aggregates import COUNTS
from clickloom_workers.events.batch import Kind, event_schema, text_bytes
from clickloom_workers.events.faults import Faults, quoted
from clickloom_workers.events.kinds import IGNORED, REQUEST, kinds_of
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.query_records import QUERY_SCHEMA
from clickloom_workers.events.records import Records
from clickloom_workers.events.texts import NO_TEXT, given, hashes
from clickloom_workers.events.times import (
    AMBIGUOUS,
    UNREADABLE,
    YEAR_1990_US,
    YEAR_2100_US,
    TimeReader,
)
from clickloom_workers.events.validation import WHOLE_FLOAT, Rows

AMBIGUOUS_DATE = "ambiguous date"
POSITION_ZERO = "position 0"

_MISSING, _BAD = -1, -2
_MAX_AD_AHEAD_US = 3_600_000_000
_FLAGS = dict.fromkeys(("true", "t", "yes", "y"), 1) | dict.fromkeys(("false", "f", "no", "n"), 0)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,\s]\d{3})+")
_HOUR_DIGITS = r"^20[0-3]\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d$"
_YEAR_2033_US = 2 * 10**15  # where such digits fall as Unix time
_CLOCK = "Check the clock that stamped it, or set input.time_format."
_TIME_FAULTS = {
    "bad timestamp": 'not ISO 8601 or Unix time. Set input.time_format, as in "%d %b %Y %Hh%M".',
    AMBIGUOUS_DATE: 'which has more than one reading. Set input.date_order: "dmy", "mdy" or "ymd".',
    "timestamp before 1990": f"which is before 1990. {_CLOCK}",
    "timestamp after 2099": f"which is after 2099. {_CLOCK}",
    "ad dated in the future": "over an hour from now. Check input.time_zone.",
}
_CLICK_FIELDS = ("impression_id", "request_id", "ad_id")
_NOT_INHERITED = ("impression_id", "ad_id", "position", "clicked", *COUNTS)

type Identify = Callable[[Array], Iterable[str]]


class Decoded(NamedTuple):
    """`events` has two more columns: `record`, its number, and `ordinal`, its place in a request.

    An aggregated table's also have its counts. A record with any fault gives no events.
    """

    events: pl.DataFrame
    faults: Faults
    ignored: Array
    query_records: pl.DataFrame | None  # in UBI


class Decoder:
    """Each record is judged by its own fields alone, so that batching changes nothing."""

    def __init__(self, settings: Settings, layout: Layout, *, takes_counts: bool = False) -> None:
        self._layout, self._input, self._takes_counts = layout, settings.input, takes_counts
        self._attributes = settings.attributes
        self._schema = event_schema(settings.attributes)
        self._click_delay_us = min(settings.input.click_delay.us, settings.join.window.us)
        self.times = TimeReader(self._input)
        # Messages about values that may have been misread, by field, and the fields in which
        # nearly all were.
        self.ambiguities: dict[str, str] = {}
        self.misread: set[str] = set()

    def decode(
        self,
        records: Records,
        identify: Identify,
        default_kind: Kind | None,
        labelled: bool = False,
    ) -> Decoded:
        """`identify` names the labelled records that have no id, given their numbers.

        In a `labelled` table, an empty `clicked` means no.
        """
        rows = self._tidied(records.rows, dict(records.faults))
        counts = records.rows["ads"].to_numpy()
        kinds = kinds_of(rows, counts, self._layout, default_kind, self._input.infer_clicks)
        shown, clicked = (rows.coded(name, _count, _MISSING) for name in COUNTS)
        kinds[(shown == 0) & np.isin(clicked, (0, _MISSING))] = IGNORED
        queries = None
        if self._layout.needs_type:
            wanted = (kinds == IGNORED) & rows.has("request_id") & rows.has("query")
            queries = pl.DataFrame({name: rows.get(name) for name in QUERY_SCHEMA}).filter(wanted)
        ignored = rows.numbers[kinds == IGNORED]
        for name, row, fault in rows.bad_values:
            if _is_used(name, kinds[row]):
                rows.reject_bad_value(row, fault)
        if (kinds == REQUEST).any():
            rows, kinds = self._spread_requests(rows, kinds, counts, records.ads)

        self._limit_text(rows, kinds)
        times, positions = self._times(rows, kinds), self._positions(rows, kinds)
        labels = rows.coded("clicked", _flag, 0 if labelled else _MISSING)
        labels[kinds != Kind.IMPRESSION] = _MISSING
        expected = _expected("1 or 0, true or false, yes or no", "clicked")
        rows.reject(labels == _BAD, "bad clicked", expected, "clicked")
        extras = self._counts(rows, kinds, labels) if "impressions" in rows.columns else {}
        self._identify(rows, kinds, labels, identify)
        events = self._events(rows, kinds, times, positions, labels, extras)
        return Decoded(events, rows.faults, ignored, queries)

    def _tidied(self, frame: pl.DataFrame, faults: Faults) -> Rows:
        columns = {column.name: column for column in frame if column.name != "ads"}
        rows = Rows(columns, columns.pop("record").to_numpy(), faults)
        rows.tidy(self._layout, self._attributes)
        for name in rows.float_ids:
            floats = (column := columns[name]).filter(column.str.contains(WHOLE_FLOAT))
            if self._input.float_ids == "number":
                columns[name] = column.str.replace(WHOLE_FLOAT, "$1")
            elif self._input.float_ids == "unknown" and len(floats):
                self.misread.update([name] if len(floats) == column.count() else ())
                self.ambiguities.setdefault(
                    name,
                    f"{name} has text such as {quoted(floats[0])}, as a float is written. Set "
                    'input.float_ids = "number" to drop the ".0", or "text" to keep it.',
                )
        return rows

    def _spread_requests(
        self, rows: Rows, kinds: Array, counts: Array, frame: pl.DataFrame
    ) -> tuple[Rows, Array]:
        """Give each ad of a request a row, which has the request's fields where it has none."""
        requests = kinds == REQUEST
        rows.reject(requests & (counts < 0), "no ads", _lacks("ads", "list of ads"))
        too_many = f"the request has more than the limit of {limits.MAX_ADS} ads. Split it."
        rows.reject(requests & (counts > limits.MAX_ADS), "too many ads", too_many)
        counts, ads = np.maximum(counts, 0), self._tidied(frame, rows.faults)
        in_request = requests.repeat(counts)
        for _, row, fault in ads.bad_values:
            if in_request[row]:
                ads.reject_bad_value(row, fault)
        if (unset := ads.unset("position")).any():  # then 0, unless no ad of its request has one
            unset &= ~np.isin(ads.numbers, ads.numbers[~unset])
            ads.columns["position"] = ads.columns["position"].set(pl.Series(unset), None)
        if "title" not in ads.columns and (requests & (counts > 1) & rows.has("title")).any():
            self.misread.update({"title"} & self._layout.mapped.keys())
            self.ambiguities["title"] = (
                "The ads of a request all take one title from it. Set input.fields.title to a path "
                f'within each ad, as in "{self._layout.paths["ads"][0]}.name", or to "".'
            )

        repeats = np.where(requests, np.where(counts > limits.MAX_ADS, 0, counts), 1)
        source = np.repeat(np.arange(rows.size), repeats)
        within = np.arange(len(source)) - (np.cumsum(repeats) - repeats)[source]
        is_ad = pl.Series(requests[source])
        ad_rows = pl.Series((np.cumsum(counts) - counts)[source] + within).set(~is_ad, None)
        columns = pl.DataFrame(rows.columns)[source].to_dict() if rows.columns else {}
        for name in columns.keys() & _NOT_INHERITED:
            columns[name] = columns[name].set(is_ad, None)
        for name, column in ads.columns.items():
            own = column.gather(ad_rows)
            columns[name] = own.fill_null(columns[name]) if name in columns else own
        spread = Rows(columns, rows.numbers[source], rows.faults)
        spread.ordinals = np.where(requests[source], within + 1, 0)
        return spread, np.where(requests, Kind.IMPRESSION, kinds)[source]

    def _limit_text(self, rows: Rows, kinds: Array) -> None:
        if len(rows.columns) * limits.MAX_TEXT_BYTES > limits.MAX_EVENT_BYTES:
            over = text_bytes(pl.DataFrame(rows.columns)) > limits.MAX_EVENT_BYTES
            detail = f"its text is over the limit of {limits.MAX_EVENT_BYTES >> 10} KiB. Cut it."
            rows.reject(over & (kinds != IGNORED), "text too long", detail)

    def _times(self, rows: Rows, kinds: Array) -> Array:
        dated = rows.has("timestamp") & (kinds != IGNORED)
        timed = (kinds == Kind.IMPRESSION) | (kinds == Kind.CLICK)
        rows.reject(timed & ~dated, "no timestamp", _lacks("timestamp"))
        if not dated.any():
            return np.zeros(rows.size, np.int64)
        times = self.times.read(rows.columns["timestamp"])
        # Only an ad is refused for a future date, since the catalogue would serve it at once.
        early = (kinds == Kind.AD) & (times > time.time_ns() // 1000 + _MAX_AD_AHEAD_US)
        wrong = times == UNREADABLE, times == AMBIGUOUS, times < YEAR_1990_US, times >= YEAR_2100_US
        for found, (cause, detail) in zip((*wrong, early), _TIME_FAULTS.items(), strict=True):
            rows.reject(dated & found, cause, detail, "timestamp")
        stamps = rows.columns["timestamp"]
        if times[dated].min() > _YEAR_2033_US and stamps.str.contains(_HOUR_DIGITS).all():
            self.misread.add("timestamp")
            self.ambiguities["timestamp"] = (
                f"timestamp is {quoted(stamps.drop_nulls()[0])}, which is read as Unix time. If it "
                'is a date and an hour, set input.time_format = "%Y%m%d%H".'
            )
        return np.where(dated, times, 0)

    def _positions(self, rows: Rows, kinds: Array) -> Array:
        shown, first = kinds == Kind.IMPRESSION, self._layout.first_position
        written = rows.coded("position", _position, _MISSING)
        missing = written == _MISSING
        rows.reject(shown & missing & (rows.ordinals == 0), "no position", _lacks("position"))
        expected = _expected(f"a whole number from {first} to {limits.MAX_POSITION}", "position")
        rows.reject(shown & (written == _BAD), "bad position", expected, "position")
        advice = "but the top is 1. If yours count from 0, set input.first_position = 0."
        rows.reject(shown & (written == 0) & (first == 1), POSITION_ZERO, advice, "position")
        return np.where(shown, np.where(missing, rows.ordinals, written + 1 - first), 0)

    def _counts(self, rows: Rows, kinds: Array, labels: Array) -> dict[str, Array]:
        """Labels each row that has counts, and drops the request that its copies would share."""
        counted = rows.has("impressions") & (kinds == Kind.IMPRESSION)
        if not self._takes_counts:
            rows.reject(
                counted, "aggregated message", "it has counts. Ingest such rows from a file."
            )
            return {}
        shown, clicked = (rows.coded(name, _count, 0) for name in COUNTS)
        for name, count in zip(COUNTS, (shown, clicked), strict=True):
            expected = _expected(f"a count up to {limits.MAX_COUNT:,}, as in 1234 or 1,234", name)
            rows.reject(counted & (count == _BAD), "bad count", expected, name)
        if "clicks" not in rows.columns:
            rows.reject(counted, "no clicks", _lacks("clicks"))
        rows.reject(
            counted & (clicked > shown), "bad count", "it has more clicks than impressions."
        )
        totals = rows.get("ad_id").str.contains(r"(?i)^(-+|total\b.*)$").fill_null(False)
        rows.reject(counted & totals.to_numpy(), "total row", "a total, not an ad.", "ad_id")
        labels[counted] = clicked[counted] > 0
        rows.columns["request_id"] = rows.get("request_id").set(pl.Series(counted), None)
        return {"impressions": np.where(counted, shown, 1), "clicks": np.where(counted, clicked, 1)}

    def _identify(self, rows: Rows, kinds: Array, labels: Array, identify: Identify) -> None:
        has_ad = rows.has("ad_id")
        rows.reject(~has_ad & (kinds <= Kind.IMPRESSION), "no ad_id", _lacks("ad_id"))
        unnamed = ~rows.has("impression_id") & ~(has_ad & rows.has("request_id"))
        unnamed &= (kinds == Kind.IMPRESSION) | (kinds == Kind.CLICK)
        if not unnamed.any():
            return
        # A request may mark only the ads that were clicked.
        to_name = unnamed & np.isin(rows.numbers, rows.numbers[labels >= 0])
        advice = (
            "there is no impression_id, nor a request_id with an ad_id. Map yours with "
            "input.fields, or input.fields.clicked for a table of labelled impressions."
        )
        rows.reject(unnamed & ~to_name, "no identity", advice)
        names = pl.Series(identify(rows.numbers[to_name]), dtype=pl.String)
        if (ordinals := pl.Series(rows.ordinals[to_name])).sum():
            names = (names + "/" + ordinals.cast(pl.String)).zip_with(ordinals > 0, names)
        ids = rows.get("impression_id")
        rows.columns["impression_id"] = ids.clone().scatter(np.flatnonzero(to_name), names)

    def _events(
        self,
        rows: Rows,
        kinds: Array,
        times: Array,
        positions: Array,
        labels: Array,
        extras: dict[str, Array],
    ) -> pl.DataFrame:
        kept = (kinds != IGNORED) & ~np.isin(rows.numbers, list(rows.faults))
        source, clicked = np.flatnonzero(kept), np.flatnonzero(kept & (labels == 1))
        kinds = np.concatenate([kinds[source], np.full(len(clicked), Kind.CLICK)])
        times = np.concatenate([times[source], times[clicked] + self._click_delay_us])
        source = np.concatenate([source, clicked])
        is_ad, is_click = kinds == Kind.AD, kinds == Kind.CLICK

        texts = {
            name: rows.columns[name]
            for name in rows.columns.keys() & self._schema.keys() - {"position"}
        }
        if texts and not (kept.all() and len(source) == rows.size):
            texts = pl.DataFrame(texts)[source].to_dict()
        nothing = NO_TEXT.clear(len(source))
        for name, column in texts.items():
            foreign = is_click & (not _is_used(name, Kind.CLICK)) | is_ad & (
                not _is_used(name, Kind.AD)
            )
            if foreign.any() and (foreign & given(column, len(source))).any():
                texts[name] = nothing.zip_with(pl.Series(foreign), column)
        ids, requests, ads = (hashes(texts.get(name), len(source)) for name in _CLICK_FIELDS)
        numbers = {
            "kind": kinds.astype(np.uint8),
            "time_us": times,
            "id": ids,
            "pair": combine_each(requests, ads),
            "position": (positions[source] * ~is_click).astype(np.int32),
        }
        extras = extras | {"record": rows.numbers, "ordinal": rows.ordinals}
        extras = {name: column[source] for name, column in extras.items()}
        return pl.DataFrame({**dict.fromkeys(self._schema, nothing), **numbers, **texts, **extras})


def _is_used(field: str, kind: int) -> bool:
    if kind == Kind.CLICK:
        return field in (*_CLICK_FIELDS, "timestamp")
    if kind == Kind.AD:
        return field in ("ad_id", *AD_FIELDS, "timestamp")
    return field not in _NOT_INHERITED if kind == REQUEST else kind != IGNORED or field == "type"


def _lacks(field: str, what: str | None = None) -> str:
    return f"there is no {what or field}. If it has another name, set input.fields.{field}."


def _expected(what: str, field: str) -> str:
    return f"expected {what}. Map another column with input.fields.{field}."


def _whole(text: str, largest: int) -> int:
    """Also as a spreadsheet writes one: 2.0, 2,0 or 2E+00. 1,000 could be one or a thousand."""
    try:
        number = float(text if _THOUSANDS.fullmatch(text) else text.replace(",", "."))
    except ValueError:
        return _BAD
    return int(number) if number.is_integer() and 0 <= number <= largest else _BAD


def _position(text: str) -> int:
    return _whole(text, limits.MAX_POSITION)


def _flag(text: str) -> int:
    return _FLAGS[text.lower()] if text.lower() in _FLAGS else _whole(text, 1)


def _count(text: str) -> int:
    """Reports write a thousand as 1,000 and none as --. 1.000 could be one or a thousand."""
    if _THOUSANDS.fullmatch(text):
        return _whole(re.sub(r"\D", "", text), limits.MAX_COUNT)
    return 0 if text == "--" else _whole(text.replace(".", ","), limits.MAX_COUNT)
