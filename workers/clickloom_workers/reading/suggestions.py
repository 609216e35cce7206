"""Settings that a file's names and values suggest. Each is tried on a sample before it is given."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.settings.families import AD_FIELDS
from clickloom_featurestore.settings.settings import Settings
from clickloom_workers.events.aggregates import COUNTS
from clickloom_workers.events.decoding import POSITION_ZERO
from clickloom_workers.events.layouts import layout_of, normalize_name
from clickloom_workers.reading.content import Content
from clickloom_workers.reading.file_reader import FileReader

# By the setting's table within [input], or "", and its key.
type Suggested = dict[tuple[str, str], Any]

# Normalized, and the likeliest first.
LABELS = ("click", "isclick", "isclicked", "wasclicked")
_FIELD_NAMES = {
    "type": "eventtype event eventname action actionname kind",
    "timestamp": "ts time eventtime eventtimestamp datetime createdat loggedat clicktime date day",
    "ads": "results items products hits",
    "impression_id": "impid impression viewid",
    "request_id": "searchid queryid reqid auctionid pageviewid serpid rankingid srchid itemlistid",
    "ad_id": "itemid productid sku creativeid listingid docid objectid item product ad",
    "position": "pos rank slot ordinal adposition",
    "impressions": "impr imps impressioncount adimpressions views",
    "clicks": "clickcount linkclicks adclicks",
    "clicked": " ".join([*LABELS, "label", "clicks"]),
    "query": "searchquery searchterm userquery querytext q search keywords",
    "user_id": "uid user userkey visitorid customerid clientid userpseudoid",
    "title": "headline adtitle producttitle productname itemname",
    "description": "desc addescription body",
    "url": "displayurl landingurl landingpage",
    "bid_term": "keyword bidphrase bidkeyword",
    "ad_group_id": "adgroup groupid",
    "campaign_id": "campaign",
    "advertiser_id": "advertiser sellerid merchantid accountid",
    "geo": "country region location",
    "device": "devicetype platform devicecategory",
    "gender": "sex",
}
_WITHIN_ADS = {"ad_id": "id", "title": "name"}
_TYPE_NAMES = {
    "impression": "view viewed show shown display imp impressions adimpression adview",
    "request": "search serp results pageview viewitemlist productlistviewed",
    "click": "clicked clicks tap open adclick selectitem productclicked",
}
_SAMPLE_BYTES = 1 << 17


def aliases_of(field: str) -> tuple[str, ...]:
    return normalize_name(field), *_FIELD_NAMES[field].split()


def sample_of(content: Content) -> Content:
    head = content.head(_SAMPLE_BYTES)
    head = head[: head.rfind(b"\n") + 1] if len(head) == _SAMPLE_BYTES else head
    is_table = content.is_table and bool(head)
    return Content(content.name, io.BytesIO(head), len(head), "line", is_table)


def unused_columns(file: FileReader) -> list[str]:
    """In JSON, the dotted paths of the first records. A list is named, and then what it holds."""
    names = dict.fromkeys(file.table.names if file.table else ())
    for line in () if file.table else file.content.head(_SAMPLE_BYTES).splitlines():
        with suppress(ValueError, RecursionError):
            names |= dict.fromkeys(path[1:] for path in _paths(json.loads(line), ""))
    used = {path.strip() for paths in file.paths_read.values() for path in paths}
    return [name for name in names if name and name not in used]


def _paths(value: object, path: str) -> Iterator[str]:
    yield from () if isinstance(value, dict) else [path]
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from _paths(inner, f"{path}.{key}")
    if isinstance(value, list) and value:
        yield from _paths(value[0], path)


def named(aliases: Iterable[str], columns: list[str]) -> str | None:
    """A nested name matches whole or by its last part: `item.id` and `product.sku` are ad ids."""
    spellings = {each: map(normalize_name, (each, each.rpartition(".")[2])) for each in columns}
    found = {spelling: each for each in reversed(columns) for spelling in spellings[each]}
    return next((found[alias] for alias in aliases if alias in found), None)


def suggest(samples: list[Content], settings: Settings, format: str | None) -> Suggested:
    def trial(changes: Suggested) -> list[FileReader]:
        own = settings.input
        for (table, key), value in changes.items():
            change = {table: getattr(own, table) | {key: tuple(value)}} if table else {key: value}
            own = replace(own, **change)
        changed = replace(settings, input=own)
        files = [FileReader(sample, changed, layout_of(changed, format)) for sample in samples]
        for file in files:
            list(file.chunks(0, lambda lines, _: pl.Series(lines).cast(pl.String)))
        return files

    def score(changes: Suggested) -> tuple[int, int]:
        files = trial(changes)
        return sum(file.kinds.total() for file in files), -sum(file.ignored for file in files)

    found: Suggested = {}
    is_native = (format or settings.input.format) == "clickloom"
    for _ in range(3):  # a setting can bring the next one to light
        files = trial(found)
        found = _proposals(files, is_native and ("", "format") not in found) | found
    for key in reversed(list(found)):
        others = {other: value for other, value in found.items() if other != key}
        found = others if score(others) > score(found) else found
    return {key: v[0] if key[0] == "fields" and len(v) == 1 else v for key, v in found.items()}


def _proposals(files: list[FileReader], is_native: bool) -> Suggested:
    found: Suggested = {}
    for file in files:
        unused, at = unused_columns(file), file.positions
        is_assumed = file.input.first_position == "format"
        if 2 * file.causes[POSITION_ZERO] > at[1]:
            found["", "first_position"] = 0
        elif is_assumed and file.layout.first_position == 0 and at[2] and not at[1]:
            found["", "first_position"] = 1
        if not is_native:
            continue
        if "action_name" in unused or {"query_id", "user_query", "application"} <= set(unused):
            return {("", "format"): "ubi"}
        if "event" in unused and {"fields", "ranking"} & set(unused):
            return {("", "format"): "metarank"}
        # Impressions and clicks may have different names for one field or type.
        names = [(("fields", field), column) for field, column in _fields(file, unused)]
        for theirs in file.types:
            kinds = (k for k, v in _TYPE_NAMES.items() if normalize_name(theirs) in v.split())
            names += [(("types", ours), theirs) for ours in kinds]
        for key, name in names:
            found[key] = list(dict.fromkeys([*found.get(key, ()), name]))
    return found


def _fields(file: FileReader, unused: list[str]) -> Iterator[tuple[str, str]]:
    """In a request, the ad's fields come from its list of ads. A click's `ad_id` lies outside."""
    read = set(file.paths_read) - ({"type"} if file.ignored and not file.kinds.total() else set())
    read -= {each.partition(".")[0] for each in unused if "." in each} - {"ads"}  # hold objects
    ads = min(file.paths_read.get("ads", [""])) or named(aliases_of("ads"), unused)
    inside = [each for each in unused if ads and each.startswith(f"{ads}.")]
    outside = [each for each in unused if each not in inside]
    has_counts = "impressions" in read or named(aliases_of("impressions"), outside)
    read |= {"clicked"} if has_counts else {"clicks"}
    for field in (each for each in _FIELD_NAMES if each not in read):
        if f"{ads}.{_WITHIN_ADS.get(field)}" in inside and not named(aliases_of(field), inside):
            yield f"ads.{field}", _WITHIN_ADS[field]
        aliases = aliases_of(field)[field in file.paths_read :]  # if our name has been of no use
        for columns in [inside] if inside and field in AD_FIELDS else [outside, inside]:
            if field in (*file.layout.paths, *COUNTS) and (match := named(aliases, columns)):
                columns.remove(match)
                yield field, match
