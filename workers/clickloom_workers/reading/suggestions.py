"""Settings that a file's names and values suggest."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from clickloom_workers.events.layouts import normalize_name

# Normalized, and the likeliest first.
_LABELS = ("click", "isclick", "isclicked", "wasclicked")
_FIELD_NAMES = {
    "type": "eventtype event eventname action actionname kind",
    "timestamp": "ts time eventtime eventtimestamp datetime createdat loggedat clicktime date",
    "impression_id": "impid impression viewid",
    "request_id": "searchid queryid reqid auctionid pageviewid serpid rankingid srchid",
    "ad_id": "itemid productid sku creativeid listingid docid objectid item product ad",
    "position": "pos rank slot ordinal adposition",
    "clicked": " ".join([*_LABELS, "label", "clicks"]),
    "query": "searchquery searchterm userquery querytext q search keywords",
    "user_id": "uid user userkey visitorid customerid clientid",
    "title": "headline adtitle producttitle productname itemname",
    "description": "desc addescription body",
    "url": "displayurl landingurl landingpage",
    "bid_term": "keyword bidphrase bidkeyword",
    "ad_group_id": "adgroup groupid",
    "campaign_id": "campaign",
    "advertiser_id": "advertiser sellerid merchantid accountid",
    "geo": "country region location",
    "device": "devicetype platform",
    "gender": "sex",
    "ads": "results items products hits",
}
_TYPE_NAMES = {
    "impression": "view viewed show shown display imp impressions adimpression adview",
    "request": "search serp results pageview",
    "click": "clicked clicks tap open adclick",
}
_WINDOW_MINUTES = (5, 10, 30, 60, 120, 360, 720, 1440, 4320, 10080)


def names_in(json_lines: bytes) -> list[str]:
    """The dotted paths of the values in a sample. A list is named, and then what it holds."""
    names: dict[str, None] = {}
    for line in json_lines.splitlines():
        with suppress(ValueError, RecursionError):
            names |= dict.fromkeys(_paths(json.loads(line), ""))
    return [name for name in names if name]


def _paths(value: object, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _paths(inner, f"{path}.{key}" if path else key)
        return
    yield path
    if isinstance(value, list) and value:
        yield from _paths(value[0], path)


def suggest_format(names: Collection[str]) -> str | None:
    if "action_name" in names or {"query_id", "user_query", "application"} <= set(names):
        return "ubi"
    return "metarank" if "event" in names and {"fields", "ranking"} & set(names) else None


def suggest_fields(missing: Collection[str], unused: list[str]) -> dict[str, str]:
    """A nested name matches whole or by its last part: `item.id` and `product.sku` are ad ids."""
    left, found = list(unused), {}
    for field, aliases in _FIELD_NAMES.items():
        matches = (
            name
            for alias in (normalize_name(field), *aliases.split())
            for name in left
            if alias in (normalize_name(name), normalize_name(name.rpartition(".")[2]))
        )
        if field in missing and (match := next(matches, None)):
            found[field] = match
            left.remove(match)
    if "ads" in found and "ad_id" in missing and f"{found['ads']}.id" in left:
        found["ads.ad_id"] = "id"
    return found


def label_in(unused: list[str]) -> str | None:
    """A column that can hardly mean anything but `clicked`."""
    return next(
        (name for name in unused if normalize_name(name.rpartition(".")[2]) in _LABELS), None
    )


def suggest_types(unknown: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for value in unknown:
        for ours, aliases in _TYPE_NAMES.items():
            if normalize_name(value) in aliases.split():
                found.setdefault(ours, []).append(value)
    return found


def suggest_window(delay_s: float) -> str:
    """The shortest round window that is twice this delay."""
    minutes = next((m for m in _WINDOW_MINUTES if 30 * m >= delay_s), _WINDOW_MINUTES[-1])
    return f"{minutes}m" if minutes < 60 else f"{minutes // 60}h"
