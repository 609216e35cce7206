"""Finding our fields among the keys of nested records, in JSON or in Parquet."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from clickloom_models.jit import Array
from clickloom_workers.events.json_values import Keys, Use, Values
from clickloom_workers.events.layouts import Layout, Paths, normalize_name
from clickloom_workers.events.records import Columns

Found = dict[str, list[Keys]]

_NAME, _VALUE = (None, "name"), (None, "value")


class NestedFields:
    """Reads the layout's fields under every spelling that `use_of` has been asked about."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._met: dict[Keys, Use] = {}
        # For each field, the dotted paths that have had a value.
        self.paths_read: dict[str, list[str]] = {}
        self._plan()

    def use_of(self, keys: Keys) -> Use:
        """What is wanted of the value that these keys lead to."""
        if use := self._met.get(keys) or self._use_of(keys):
            self._met[keys] = use
        return use

    def read(self, values: Values) -> tuple[Columns, Array | None, Columns]:
        """The records' columns, each one's number of ads, and the ads' columns."""
        if len(self._met) > self._planned:
            self._plan()
        return self._columns(values, self.found), *self._ads(values)

    def _ads(self, values: Values) -> tuple[Array | None, Columns]:
        counts = np.full(values.records, -1)
        parts, owners = [], []
        for keys, found in self._found_in_ads.items():
            if (lengths := values.lengths.get(keys)) is None or lengths.max() < 0:
                continue
            columns = self._columns(values, found, (*keys, None))
            self._record_path("ads", keys)
            if (bare := values.texts.get((*keys, None))) is not None:
                columns["ad_id"] = (
                    _first_given([columns["ad_id"], bare]) if "ad_id" in columns else bare
                )
            owner = _owners(lengths)
            columns = columns or {"ad_id": pl.Series(dtype=pl.String).clear(len(owner))}
            ads, first = pl.DataFrame(columns), counts[owner] < 0
            parts.append(ads if first.all() else ads.filter(first))
            owners.append(owner[first])
            counts = np.where(counts < 0, lengths, counts)
        if not parts:
            return None, {}
        if len(parts) > 1:
            order = np.argsort(np.concatenate(owners), kind="stable")
            parts = [pl.concat(parts, how="diagonal")[order]]
        return counts, parts[0].to_dict()

    def _use_of(self, keys: Keys) -> Use:
        layout, use = self._layout, Use(0)
        paths = layout.paths
        if None in keys and self._is_ad_list(keys[: (item := keys.index(None))]):
            paths, keys = layout.ad_paths, keys[item + 1 :]
        if not keys:
            return Use.TEXT | Use.KEYS
        if layout.named_values and keys[0] == layout.named_values:
            uses = {(): Use.ITEMS, (None,): Use.KEYS, _NAME: Use.TEXT, _VALUE: Use.TEXT}
            return uses.get(keys[1:], use)
        for name, choices in paths.items():
            for path in choices:
                for rest in _left_of(path.split("."), keys):
                    use |= Use.KEYS if rest else Use.ITEMS if name == "ads" else Use.TEXT
        return use

    def _is_ad_list(self, keys: Keys) -> bool:
        return any(spells(path, keys) for path in self._layout.paths["ads"])

    def _plan(self) -> None:
        """Work out the keys that lead to each field, the likeliest first."""
        self._planned = len(self._met)
        self.found = self._find(self._layout.paths, ())
        self._found_in_ads = {
            keys: self._find(self._layout.ad_paths, (*keys, None))
            for keys in self.found.pop("ads", [])
            if keys[0] != self._layout.named_values
        }

    def _find(self, paths: Paths, within: Keys) -> Found:
        """A path into the named values ends with the name."""
        met = [keys[len(within) :] for keys in self._met if keys[: len(within)] == within]
        holder = self._layout.named_values

        def spellings(path: str) -> list[Keys]:
            first, _, name = path.partition(".")
            if first == holder and name:
                return [(holder, name)] if (holder,) in met else []
            matches = (keys for keys in met if spells(path, keys))
            return sorted(matches, key=lambda k: (len(k), ".".join(map(str, k)) != path, k))

        found = {name: [k for path in paths[name] for k in spellings(path)] for name in paths}
        return {name: choices for name, choices in found.items() if choices}

    def _columns(self, values: Values, found: Found, within: Keys = ()) -> Columns:
        holder, columns = self._layout.named_values, {}
        named = _by_name(values, (*within, holder)) if holder else {}
        for name, choices in found.items():
            texts = []
            for keys in choices:
                is_named = keys[0] == holder
                text = (
                    named.get(normalize_name(str(keys[-1])))
                    if is_named
                    else values.texts.get(within + keys)
                )
                if text is not None and text.null_count() < len(text):
                    texts.append(text)
                    self._record_path(name, within + keys)
            if texts:
                columns[name] = _first_given(texts)
        return columns

    def _record_path(self, name: str, keys: Keys) -> None:
        if (path := ".".join(filter(None, keys))) not in self.paths_read.setdefault(name, []):
            self.paths_read[name].append(path)


def _left_of(parts: list[str], keys: Keys) -> Iterator[list[str]]:
    """What remains of a path after these keys: `item.sku` may be one key, or a key in a key."""
    if not keys:
        yield parts
    elif keys[0] is not None:
        for used in range(1, len(parts) + 1):
            if normalize_name(keys[0]) == normalize_name("".join(parts[:used])):
                yield from _left_of(parts[used:], keys[1:])


def spells(path: str, keys: Keys) -> bool:
    return [] in _left_of(path.split("."), keys)


def _owners(lengths: Array) -> Array:
    return np.repeat(np.arange(len(lengths)), np.maximum(lengths, 0))


def _by_name(values: Values, keys: Keys) -> Columns:
    """A column for each normalized name in lists of {"name": ..., "value": ...}."""
    names, texts = values.texts.get(keys + _NAME), values.texts.get(keys + _VALUE)
    if names is None or texts is None:
        return {}
    lengths, columns = values.lengths[keys], Columns()
    entries = pl.DataFrame({"name": names, "value": texts, "row": _owners(lengths)})
    entries = entries.drop_nulls().sort("name", maintain_order=True)
    for (name,), group in entries.partition_by("name", as_dict=True).items():
        column = columns.setdefault(
            normalize_name(name), pl.Series(dtype=pl.String).clear(len(lengths))
        )
        column.scatter(group["row"], group["value"])
    return columns


def _first_given(columns: list[pl.Series]) -> pl.Series:
    first = columns[0]
    for other in columns[1:]:
        first = first.zip_with((first.str.strip_chars() != "").fill_null(False), other)
    return first
