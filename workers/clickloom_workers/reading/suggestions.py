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
    "impressions": "impr imps",
    "clicks": "",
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


def sample_of(content: Content) -> Content:
    head = content.head(_SAMPLE_BYTES)
    head = head[: head.rfind(b"\n") + 1] if len(head) == _SAMPLE_BYTES else head
    return Content(
        content.name, io.BytesIO(head), len(head), "line", content.is_table and bool(head)
    )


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
            own = replace(
                own, **{table: getattr(own, table) | {key: value}} if table else {key: value}
            )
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
    return found


def _proposals(files: list[FileReader], is_native: bool) -> Suggested:
    found: Suggested = {}
    for file in files:
        unused, top = unused_columns(file), file.layout.first_position
        if 2 * file.causes[POSITION_ZERO] > file.positions[1]:
            found["", "first_position"] = 0
        elif (
            top == 0
            and file.positions[2]
            and not file.positions[1]
            and file.input.first_position == "format"
        ):
            found["", "first_position"] = 1
        if not is_native:
            continue
        if "action_name" in unused or {"query_id", "user_query", "application"} <= set(unused):
            return {("", "format"): "ubi"}
        if "event" in unused and {"fields", "ranking"} & set(unused):
            return {("", "format"): "metarank"}
        # Impressions and clicks may have different names for one field.
        for key, column in _fields(file, unused).items():
            others = found.get(("fields", key), column)
            found["fields", key] = column if others == column else (*_as_tuple(others), column)
        for ours, aliases in _TYPE_NAMES.items():
            if theirs := [each for each in file.types if normalize_name(each) in aliases.split()]:
                found["types", ours] = list(
                    dict.fromkeys([*found.get(("types", ours), ()), *theirs])
                )
    return found


def _as_tuple(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def _fields(file: FileReader, unused: list[str]) -> dict[str, str]:
    found, is_all_ignored = dict[str, str](), file.ignored and not file.kinds.total()
    for field, aliases in _FIELD_NAMES.items():
        ads = found.get("ads") or next(iter(file.paths_read.get("ads", ())), None)
        columns, names = [each for each in unused if each not in found.values()], aliases.split()
        inside = [each for each in columns if each.startswith(f"{ads}.")]
        is_read = field in file.paths_read and not (field == "type" and is_all_ignored)
        match = named(
            [normalize_name(field)] * (field not in file.paths_read) + names,
            inside if ads and field in AD_FIELDS else columns,
        )
        is_count = "impressions" in found or "impressions" in file.paths_read
        if field not in (*file.layout.paths, "impressions", "clicks") or field == (
            "clicked" if is_count else "clicks"
        ):
            continue
        if match and not is_read:
            found[field] = match
        if field in _WITHIN_ADS and match not in inside and named([_WITHIN_ADS[field]], inside):
            found[f"ads.{field}"] = _WITHIN_ADS[field]
    return found
