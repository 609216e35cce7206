"""JSON Lines to columns, with each bad line set aside."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import polars as pl

from clickloom_models.jit import Array
from clickloom_workers.reading.faults import NOT_UTF8, TOO_LARGE, Fault, Faults
from clickloom_workers.reading.layouts import Layout, Paths, fold
from clickloom_workers.reading.limits import MAX_ADS, MAX_DEPTH, MAX_RECORD_BYTES, MAX_VALUES
from clickloom_workers.reading.outline import CROWDED, DEEP, PLAIN, SEEN_SLOTS, SUSPECT, outline
from clickloom_workers.reading.records import Columns, Records

Keys = tuple[str, ...]
Found = dict[str, list[Keys]]
Schema = dict[str, Any]

_NAMED_VALUES = pl.List(pl.Struct({"name": pl.String, "value": pl.String}))
_TOO_DEEP = Fault(
    "nested too deeply", f"the record nests past the limit of {MAX_DEPTH} levels. Flatten it."
)
_TOO_MANY_VALUES = Fault(
    "too many values",
    f"the record has more than the limit of {MAX_VALUES:,} values. Drop the fields that are not "
    f"needed, and keep a request to {MAX_ADS} ads.",
)
_NOT_AN_OBJECT = Fault(
    "not a JSON object", "the record is not a JSON object. Write one {...} for each record."
)


class JsonLines:
    """Reads the layout's fields under every spelling of their keys that it has met."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._seen = np.zeros(SEEN_SLOTS, np.uint64)
        # By how many objects deep they are and their folded form.
        self._keys: dict[tuple[int, str], set[str]] = defaultdict(set)
        # For each field, the dotted paths that have had a value.
        self.paths_read: dict[str, list[str]] = {}
        self._wanted = {
            fold("".join(parts[start:stop]))
            for paths in (*layout.paths.values(), *layout.ad_paths.values())
            for parts in (path.split(".") for path in paths)
            for stop in range(len(parts) + 1)
            for start in range(stop)
        }
        self._plan()

    def read(self, data: bytes) -> Records:
        """`data` ends with a newline. A record's number is its line's, from 0."""
        bounds, states = self._outline(data)

        def line(number: int) -> bytes:
            return data[bounds[number] : bounds[number + 1]].rstrip(b"\r\n")[:MAX_RECORD_BYTES]

        faults: Faults = dict.fromkeys(np.flatnonzero(states == DEEP).tolist(), _TOO_DEEP)
        faults |= dict.fromkeys(np.flatnonzero(states == CROWDED).tolist(), _TOO_MANY_VALUES)
        large = np.flatnonzero(np.diff(bounds) > MAX_RECORD_BYTES + 1)
        faults |= dict.fromkeys(large.tolist(), TOO_LARGE)
        states[large] = DEEP
        frame = None
        for find_suspects in (_refused_by_msgspec, _refused_by_polars, None):
            numbers, text = _mend(data, bounds, states, faults)
            try:
                frame = _parse(text, self._schema)
                break
            except pl.exceptions.ComputeError:
                if find_suspects is None:
                    raise
                plain = np.flatnonzero(states == PLAIN)
                lines = data.split(b"\n")
                states[plain[list(find_suspects([lines[at] for at in plain.tolist()]))]] = SUSPECT
        assert frame is not None
        columns = self._columns(frame, self.found)
        return Records(len(states), numbers, columns, faults, line, *self._ads(frame, text))

    def _outline(self, data: bytes) -> tuple[Array, Array]:
        codes = np.frombuffer(data, np.uint8)
        lines = np.count_nonzero(codes == ord("\n"))
        bounds, states = np.zeros(lines + 1, np.int64), np.empty(lines, np.uint8)
        keys = np.empty((len(data) // 3 + 1, 3), np.int32)
        new = outline(codes, self._seen, bounds[1:], states, keys)
        wanted = False
        for start, stop, level in keys[:new].tolist():
            with suppress(ValueError):
                key = msgspec.json.decode(data[start:stop], type=str)
                if (name := fold(key)) in self._wanted:
                    self._keys[level, name].add(key)
                    wanted = True
        if wanted:
            self._plan()
        return bounds, states

    def _plan(self) -> None:
        """Work out the keys that lead to each field, and the schema that reads just those."""
        self.found = self._find(self._layout.paths, 1)
        ad_lists = self.found.pop("ads", [])
        for choices in self.found.values():
            choices[:] = [keys for keys in choices if all(keys[: len(a)] != a for a in ad_lists)]
        self._found_in_ads = {
            keys: self._find(self._layout.ad_paths, len(keys) + 1) for keys in ad_lists
        }
        lists = {
            keys: pl.List(pl.Struct(self._schema_of(found, {}) or {"ad_id": pl.String}))
            for keys, found in self._found_in_ads.items()
        }
        self._schema = self._schema_of(self.found, lists)

    def _find(self, paths: Paths, level: int) -> Found:
        found = {
            name: [keys for path in choices for keys in self._spellings(path.split("."), level)]
            for name, choices in paths.items()
        }
        return {name: choices for name, choices in found.items() if choices}

    def _spellings(self, parts: list[str], level: int) -> Iterator[Keys]:
        """`item.sku` may be one key, or a key within a key."""
        if parts[0] == self._layout.named_values and len(parts) > 1:
            if parts[0] in self._keys.get((level, fold(parts[0])), ()):
                yield (parts[0], ".".join(parts[1:]))
            return
        for used in range(len(parts), 0, -1):
            name = ".".join(parts[:used])
            for key in sorted(
                self._keys.get((level, fold(name)), ()), key=lambda k: (k != name, k)
            ):
                rests = self._spellings(parts[used:], level + 1) if parts[used:] else [()]
                yield from ((key, *rest) for rest in rests)

    def _schema_of(self, found: Found, lists: dict[Keys, Any]) -> Schema:
        leaves: dict[Keys, Any] = {}
        for keys in (keys for choices in found.values() for keys in choices):
            named = keys[0] == self._layout.named_values and len(keys) > 1
            leaves |= {keys[:1]: _NAMED_VALUES} if named else {keys: pl.String}
        return _nest(leaves | lists)

    def _columns(self, frame: pl.DataFrame, found: Found, within: Keys = ()) -> Columns:
        holder, columns = self._layout.named_values, {}
        named = _by_name(frame[holder]) if holder and frame.schema.get(holder) == pl.List else {}
        for name, choices in found.items():
            texts = []
            for keys in choices:
                text = named.get(fold(keys[-1])) if keys[0] == holder else _follow(frame, keys)
                if text is not None and text.dtype == pl.String and text.null_count() < len(text):
                    texts.append(text)
                    self._note_read(name, within + keys)
            if texts:
                columns[name] = _first_given(texts)
        return columns

    def _note_read(self, name: str, keys: Keys) -> None:
        if (path := ".".join(keys)) not in self.paths_read.setdefault(name, []):
            self.paths_read[name].append(path)

    def _ads(self, frame: pl.DataFrame, text: bytes) -> tuple[Array | None, Columns]:
        counts = np.full(frame.height, -1)
        parts, owners = [], []
        for keys, found in self._found_in_ads.items():
            lists = _follow(frame, keys)
            if lists.null_count() == len(lists) or lists.dtype != pl.List:
                continue
            lengths = lists.list.len().cast(pl.Int64).fill_null(-1).to_numpy()
            ads = _flatten(lists)
            columns = self._columns(ads.struct.unnest(), found, keys)
            self._note_read("ads", keys)
            if ads.null_count():
                bare = _parse(text, _nest({keys: pl.List(pl.String)}))
                ids = _flatten(_follow(bare, keys)).set(ads.is_not_null(), None)
                columns["ad_id"] = _first_given([columns.get("ad_id", ids), ids])
            owner = np.repeat(np.arange(frame.height), np.maximum(lengths, 0))
            first = counts[owner] < 0
            parts.append(pl.DataFrame(columns, height=len(ads)).filter(first))
            owners.append(owner[first])
            counts = np.where(counts < 0, lengths, counts)
        if not parts:
            return None, {}
        if len(parts) > 1:
            order = np.argsort(np.concatenate(owners), kind="stable")
            parts = [pl.concat(parts, how="diagonal")[order]]
        return counts, parts[0].to_dict()


def _parse(text: bytes, schema: Schema) -> pl.DataFrame:
    schema = schema or {"type": pl.String}
    if not text:
        return pl.DataFrame(schema=schema)
    # The errors ignored are values of another shape than the schema's, which become null.
    return pl.read_ndjson(text, schema=schema, ignore_errors=True).rechunk()


def _nest(leaves: dict[Keys, Any]) -> Schema:
    schema = {keys[0]: dtype for keys, dtype in leaves.items() if len(keys) == 1}
    for key in {keys[0] for keys in leaves if len(keys) > 1}:
        inner = {keys[1:]: dtype for keys, dtype in leaves.items() if keys[0] == key and keys[1:]}
        schema[key] = pl.Struct(_nest(inner))
    return schema


def _follow(frame: pl.DataFrame, keys: Keys) -> pl.Series:
    column = frame.get_column(keys[0])
    for key in keys[1:]:
        column = column.struct.field(key)
    return column


def _by_name(lists: pl.Series) -> Columns:
    """A column for each folded name in lists of {"name": ..., "value": ...}."""
    entries = _flatten(lists).struct.unnest()
    owners = np.repeat(np.arange(len(lists)), lists.list.len().fill_null(0).to_numpy())
    columns: Columns = {}
    entries = entries.with_columns(row=owners).drop_nulls().sort("name", maintain_order=True)
    for (name,), group in entries.partition_by("name", as_dict=True).items():
        column = columns.setdefault(fold(name), pl.Series(dtype=pl.String).clear(len(lists)))
        column.scatter(group["row"], group["value"])
    return columns


def _flatten(lists: pl.Series) -> pl.Series:
    return lists.explode(empty_as_null=False, keep_nulls=False)


def _first_given(columns: list[pl.Series]) -> pl.Series:
    first = columns[0]
    for other in columns[1:]:
        first = first.zip_with((first.str.strip_chars() != "").fill_null(False), other)
    return first


def _mend(data: bytes, bounds: Array, states: Array, faults: Faults) -> tuple[Array, bytes]:
    """The numbers and text of the readable lines, each suspect rewritten or added to `faults`."""
    readable = states == PLAIN
    odd = np.flatnonzero(~readable).tolist()
    if not odd:
        return np.arange(len(states)), data
    view, suspects = memoryview(data), set(np.flatnonzero(states == SUSPECT).tolist())
    pieces: list[bytes | memoryview] = []
    for previous, number in pairwise([-1, *odd]):
        if previous + 1 < number:
            pieces.append(view[bounds[previous + 1] : bounds[number]])
        if number in suspects and number not in faults:
            line = _rewrite(data[bounds[number] : bounds[number + 1]])
            if isinstance(line, Fault):
                faults[number] = line
            else:
                pieces.append(line)
                readable[number] = True
    pieces.append(view[bounds[odd[-1] + 1] :])
    return np.flatnonzero(readable), b"".join(pieces)


def _rewrite(line: bytes) -> bytes | Fault:
    """Python's parser also takes what other programs write: NaN, huge numbers, half an emoji."""
    try:
        record = _LENIENT.decode(line.decode("utf-8-sig").rstrip())
    except UnicodeDecodeError:
        return NOT_UTF8
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at').lower()} at character {error.pos + 1}"
        return Fault("invalid JSON", f"the record is not valid JSON: {problem}. Check its writer.")
    if not isinstance(record, dict):
        return _NOT_AN_OBJECT
    text = json.dumps(record, ensure_ascii=False) + "\n"
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _fraction(digits: str) -> float | str | None:
    """One too large to be exact keeps its exponent, which shows that it is no id."""
    number = float(digits)
    if not math.isfinite(number):
        return None
    return number if number < 2**53 else f"{number:.16e}"


_LENIENT = json.JSONDecoder(
    parse_constant=lambda _: None,
    parse_int=lambda digits: int(digits) if len(digits) < 19 else digits,
    parse_float=_fraction,
    strict=False,
)
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


def _refused_by_msgspec(lines: list[bytes]) -> Iterator[int]:
    for at, line in enumerate(lines):
        try:
            _check_syntax(line.decode())
        except ValueError:
            yield at


def _refused_by_polars(lines: list[bytes], first: int = 0) -> Iterator[int]:
    """Valid JSON that it cannot hold is rare enough to be found by halving."""
    try:
        _parse(b"\n".join(lines), {})
    except pl.exceptions.ComputeError:
        if len(lines) <= 64:
            yield from range(first, first + len(lines))
        else:
            half = len(lines) // 2
            yield from _refused_by_polars(lines[:half], first)
            yield from _refused_by_polars(lines[half:], first + half)
