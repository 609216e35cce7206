"""From the user's columns to our fields, for every format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from clickloom_workers.events.faults import Faults
from clickloom_workers.events.json_records import loads
from clickloom_workers.events.layouts import Layout, Paths, normalize_name
from clickloom_workers.events.records import Column, Columns, Parsed, Records, columns_of
from clickloom_workers.events.texts import NO_TEXT, to_texts

# How databases and data frames write a missing value in CSV. In free text, only the first is one.
_NULLS = ("\\N", "NULL", "null", "NaN", "nan", "None", "N/A", "#N/A", "NA", "<NA>")
_FREE_TEXT = ("query", "title", "description", "bid_term", "geo")

type _Fields = dict[str, pl.Series]


class Mapper:
    def __init__(self, layout: Layout, *, has_null_words: bool = False) -> None:
        self._layout, self._has_null_words = layout, has_null_words
        # For each field, the paths at which it has been found, as the records spell them.
        self.paths_read: dict[str, dict[str, None]] = {}

    def map(self, slices: Iterable[Parsed]) -> Records:
        rows, ads, faults = list[_Fields](), list[_Fields](), Faults()
        for numbers, columns, own_faults in slices:
            faults |= own_faults
            level, records = _Level(columns, self._layout), np.array(numbers, np.int64)
            counts = np.full(len(records), -1)
            for path, lists in self._ad_lists(level):
                lengths = np.array([-1 if each is None else len(each) for each in lists], np.int64)
                is_first, counts = counts < 0, np.where(counts < 0, lengths, counts)
                items = [
                    ad for each in np.flatnonzero(is_first).tolist() for ad in lists[each] or ()
                ]
                owners = records.repeat(lengths.clip(0) * is_first)
                ads.append({"record": pl.Series(owners), **self._ad_fields(path, items)})
            fields = self._fields(level, self._layout.paths)
            rows.append({"record": pl.Series(records), "ads": pl.Series(counts), **fields})
        return Records(_joined(rows), _joined(ads), faults)

    def _ad_lists(self, level: _Level) -> Iterator[tuple[str, list[Any]]]:
        for path, holder, key in level.find(self._layout.paths["ads"]):
            values = map(_unwrapped, _values(holder.columns[key]))
            lists = [each if type(each) is list else None for each in values]
            # A record's own fields may come from its only ad, as in a click that has `items`.
            holder.columns[key] = [each if each and len(each) == 1 else None for each in lists]
            if lists.count(None) < len(lists):
                self.paths_read.setdefault("ads", {})[path] = None
                yield path, lists

    def _ad_fields(self, path: str, items: list[Any]) -> _Fields:
        fields = self._fields(_Level.within(items, self._layout), self._layout.ad_paths, f"{path}.")
        bare = to_texts([None if isinstance(each, dict | tuple) else each for each in items])
        return fields | {"ad_id": _or_else(fields.get("ad_id"), bare)}

    def _fields(self, level: _Level, paths: Paths, prefix: str = "") -> _Fields:
        fields: _Fields = {}
        for name in paths.keys() - {"ads"}:
            for path, holder, key in level.find(paths[name]):
                texts = to_texts(holder.columns[key], joins_lists=name in self._layout.list_fields)
                if self._has_null_words:
                    texts = texts.set(texts.is_in(null_words(name)), None)
                fields[name] = _or_else(fields.get(name), texts)
                self.paths_read.setdefault(name, {})[prefix + path] = None
        return fields


def null_words(field: str) -> list[str]:
    return [
        space + null for null in _NULLS[: 1 if field in _FREE_TEXT else None] for space in ("", " ")
    ]


class _Level:
    """The columns at one depth of the records."""

    def __init__(self, columns: Columns, layout: Layout) -> None:
        self.columns, self._layout = dict(columns), layout
        self._inner: dict[str, _Level] = {}
        self._keys: dict[str, list[str]] = {}
        for key in sorted(columns):
            self._keys.setdefault(normalize_name(key), []).append(key)

    @classmethod
    def within(cls, column: Column, layout: Layout) -> _Level:
        if isinstance(column, pl.Series) and column.dtype == pl.Struct:
            return cls(column.struct.unnest().to_dict(), layout)
        objects = [each if type(each) is dict else _as_object(each) for each in _values(column)]
        return cls(columns_of(objects, layout.reads), layout)

    def find(self, paths: Sequence[str]) -> Iterator[tuple[str, _Level, str]]:
        """Each spelling of these paths, with the level and key of its column.

        `item.sku` may be one key, or a key within a key.
        """
        for path in paths:
            for key in sorted(self._keys.get(normalize_name(path), ()), key=path.__ne__):
                yield key, self, key
            for dot in (at for at, mark in enumerate(path) if mark == "."):
                for key in self._keys.get(normalize_name(path[:dot]), ()):
                    if key not in self._inner:
                        self._inner[key] = self.within(self.columns[key], self._layout)
                    for rest, level, last in self._inner[key].find([path[dot + 1 :]]):
                        yield f"{key}.{rest}", level, last


def _values(column: Column) -> Sequence[Any]:
    return column.to_list() if isinstance(column, pl.Series) else column


def _unwrapped(value: Any) -> Any:
    """JSON held in a string, and the record of an Avro union without its name."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return loads(value.encode())
    return value[1] if isinstance(value, tuple) else value


def _as_object(value: Any) -> dict[Any, Any]:
    """A list is entered by an entry's key, by an index, or by what its objects hold."""
    if not isinstance(value := _unwrapped(value), list):
        return value if isinstance(value, dict) else {}
    objects = [each for each in map(_unwrapped, value) if isinstance(each, dict)]
    if objects and all("value" in each and ("key" in each or "name" in each) for each in objects):
        return {str(each.get("key", each.get("name"))): each["value"] for each in objects}
    found = defaultdict[Any, list[Any]](list)
    for key, item in chain.from_iterable(map(dict.items, objects)):
        found[key] += () if item is None else [item]
    agreed = {k: v[0] if v.count(v[0]) == len(v) else v for k, v in found.items() if v}
    return {str(at): each for at, each in enumerate(value)} | agreed


def _or_else(first: pl.Series | None, other: pl.Series) -> pl.Series:
    if first is None or other.null_count() == len(other):
        return other if first is None else first
    return first.zip_with((first.str.strip_chars() != "").fill_null(False), other)


def _joined(parts: list[_Fields]) -> pl.DataFrame:
    """In the order of the records. Making a frame of each part would cost a tenth of decoding."""
    columns = {} if parts else dict.fromkeys(("record", "ads"), pl.Series(dtype=pl.Int64))
    for name in dict.fromkeys(chain.from_iterable(parts)):
        pieces = (
            part[name] if name in part else NO_TEXT.clear(len(part["record"])) for part in parts
        )
        columns[name] = pl.concat(pieces, rechunk=True)
    frame = pl.DataFrame(columns)
    return frame if frame["record"].is_sorted() else frame.sort("record", maintain_order=True)
