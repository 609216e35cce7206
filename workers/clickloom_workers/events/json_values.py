"""The wanted values of JSON Lines, as a column of text for each path."""

import math
from collections.abc import Callable
from contextlib import suppress
from enum import Flag, auto
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from clickloom_models.jit import Array, inline_kernel, kernel, load_word
from clickloom_workers.events.json_syntax import (
    BACKSLASH,
    CLOSE_OBJECT,
    COLON,
    COMMA,
    ESCAPED,
    EXPONENT,
    HAS_KEYS,
    ITEMS,
    LIST,
    LOWER,
    NULL,
    OBJECT,
    OPEN_OBJECT,
    PLAIN,
    QUOTE,
    ROOT,
    SEEN_SLOTS,
    SPACE,
    TABLE,
    UNESCAPED,
    UNWANTED,
    byte_at,
    escaped_unit,
    scan,
    skip_bare,
    skip_plain,
)

# The keys that lead to a value, with None for the items of a list.
Keys = tuple[str | None, ...]

_WORD = 8
_NULL_WORD = int.from_bytes(b"null", "little")
_KEPT_ESCAPED = tuple(b'"\n\r')
_HIGH, _LOW, _AFTER_LOW, _REPLACEMENT = 0xD800, 0xDC00, 0xE000, 0xFFFD


class Use(Flag):
    """An object or a list that is not entered reads as its JSON."""

    TEXT = auto()
    KEYS = auto()
    ITEMS = auto()


class Values(NamedTuple):
    """A path has a row for each item of its innermost list, or else for each record.

    A path that no row has is left out.
    """

    records: int
    texts: dict[Keys, pl.Series]
    # Of the lists that were entered. Negative where the row has none.
    lengths: dict[Keys, Array]


class JsonValues:
    """`use_of` is asked about each path when it is first met. `paths` numbers the wanted ones."""

    def __init__(self, use_of: Callable[[Keys], Use]) -> None:
        self._use_of = use_of
        self.paths: dict[Keys, int] = {(): ROOT}
        self._nodes = [[True, UNWANTED, ROOT]]
        self._known: dict[int, int] = {}
        self._seen = np.zeros(SEEN_SLOTS, np.int64)

    def read(self, data: bytes, bounds: Array, states: Array) -> Values:
        """Each line whose state is RECORD is read, or given another state."""
        codes = np.frombuffer(data, np.uint8)
        tape = np.empty((len(data) // 2 + 1, 4), np.int32)
        new_keys = np.empty((len(data) // 3 + 1, 4), np.int64)
        while True:
            nodes = np.array(self._nodes, np.int64)
            known = np.array(list(self._known.items()), np.int64).reshape(-1, 2)
            size, found = scan(codes, bounds, states, nodes, known, self._seen, tape, new_keys)
            paths = list(self.paths)
            for parent, key_hash, start, stop in new_keys[:found].tolist():
                with suppress(ValueError):
                    keys = (*paths[parent], msgspec.json.decode(data[start:stop], type=str))
                    if (node := self._node(keys, self._nodes[parent][TABLE])) != UNWANTED:
                        self._known[key_hash] = node
            if len(self._known) == len(known):
                return self._values(codes, tape[:size], nodes)

    def _node(self, keys: Keys, table: int | None) -> int:
        """Items have no `table`: they are its rows."""
        if keys not in self.paths and (use := self._use_of(keys)):
            node = self.paths[keys] = len(self._nodes)
            self._nodes.append([Use.KEYS in use, UNWANTED, node if table is None else table])
            if Use.ITEMS in use:
                self._nodes[node][ITEMS] = self._node((*keys, None), None)
        return self.paths.get(keys, UNWANTED)

    def _values(self, codes: Array, tape: Array, nodes: Array) -> Values:
        counts, sizes = np.zeros((2, len(nodes)), np.int64)
        _measure(tape, nodes, counts, sizes)
        # A node's offsets and kinds have an entry for each row of its table, and one more.
        rows = counts[nodes[:, TABLE]]
        slots, starts = (np.cumsum([0, *each]) for each in ((rows + 1) * (counts > 0), sizes))
        text = pa.allocate_buffer(starts[-1] + 2 * _WORD)
        # A word starts at every byte, so that text is copied eight bytes at a time.
        out = np.ndarray(starts[-1] + _WORD, np.uint64, text, strides=(1,))
        offsets, lengths = np.empty((2, slots[-1]), np.int64)
        kinds = np.full(slots[-1], NULL, np.uint8)
        _gather(codes, tape, nodes, slots, starts, out, offsets, kinds, lengths)

        columns, lists, exponents = {}, {}, kinds == EXPONENT
        given, has_exponents = (kinds == PLAIN) | exponents, exponents.any()
        for keys, node in self.paths.items():
            own = slice(slots[node], slots[node + 1] - 1)
            if counts[node] and nodes[node, ITEMS] != UNWANTED:
                lists[keys] = np.where(kinds[own] == LIST, lengths[own], -1)
            if sizes[node]:
                parts = (
                    np.packbits(given[own], bitorder="little"),
                    offsets[own.start : own.stop + 1],
                )
                buffers = [*map(pa.py_buffer, parts), text[starts[node] : starts[node + 1]]]
                columns[keys] = pl.Series(
                    pa.Array.from_buffers(pa.large_string(), rows[node], buffers)
                )
                if has_exponents and exponents[own].any():
                    columns[keys] = _without_exponents(columns[keys], exponents[own])
        return Values(int(counts[ROOT]), columns, lists)


def _without_exponents(column: pl.Series, rows: Array) -> pl.Series:
    numbers = pl.Series(map(_in_digits, column.filter(rows)), dtype=pl.String)
    return column.scatter(np.flatnonzero(rows), numbers)


def _in_digits(written: str) -> str | None:
    """One too large to be exact keeps its exponent, which shows that it is no id."""
    number = float(written)
    if not math.isfinite(number):
        return None
    is_exact = abs(number) < 2**53
    return np.format_float_positional(number, trim="-") if is_exact else f"{number:.16e}"


@inline_kernel
def _is_entered(nodes: Array, node: int, kind: int) -> bool:
    if kind == OBJECT:
        return nodes[node, HAS_KEYS] != 0
    return kind == LIST and nodes[node, ITEMS] != UNWANTED


@kernel
def _measure(tape: Array, nodes: Array, counts: Array, sizes: Array) -> None:
    """Each node's number of values, and enough bytes for their text: none if it has no text."""
    for entry in range(len(tape)):
        node, kind = tape[entry, 0], tape[entry, 1]
        counts[node] += 1
        if kind != NULL and not _is_entered(nodes, node, kind):
            size = (tape[entry, 3] - tape[entry, 2]) << (kind >= OBJECT)
            sizes[node] = max(sizes[node], _WORD) + size


@inline_kernel
def _copy(data: Array, start: int, stop: int, out: Array, size: int) -> int:
    at, after = start, size + stop - start
    while at < stop and at + _WORD <= len(data):
        out[np.uint64(size)] = load_word(data, at)
        at, size = at + _WORD, size + _WORD
    while at < stop:
        out[size] = data[at]
        at, size = at + 1, size + 1
    return after


@inline_kernel
def _put_utf8(point: int, out: Array, size: int) -> int:
    if point < 0x80:
        out[size] = point
        return size + 1
    more = 1 + (point >= 0x800) + (point >= 0x10000)
    out[size] = (0xFF80 >> more) & 0xFF | point >> 6 * more
    for at in range(1, more + 1):
        out[size + at] = 0x80 | (point >> 6 * (more - at)) & 0x3F
    return size + more + 1


@inline_kernel
def _put_text(data: Array, at: int, out: Array, size: int, quoted: np.bool_) -> tuple[int, int]:
    """Up to the closing quote. `quoted` text keeps its quotes and line ends escaped."""
    while byte_at(data, at) != QUOTE:
        if byte_at(data, at) != BACKSLASH:
            stop = skip_plain(data, at)
            at, size = stop, _copy(data, at, stop, out, size)
            continue
        point, stop = escaped_unit(data, at), at + 6
        if point < 0:
            point, stop = UNESCAPED[byte_at(data, at + 1)], at + 2
        elif _HIGH <= point < _AFTER_LOW:
            low = escaped_unit(data, stop)
            if point < _LOW <= low < _AFTER_LOW:
                point, stop = 0x10000 + ((point - _HIGH) << 10 | low - _LOW), at + 12
            else:
                point = _REPLACEMENT
        if quoted and point in _KEPT_ESCAPED:
            size = _copy(data, at, stop, out, size)
        else:
            size = _put_utf8(point, out, size)
        at = stop
    return at, size


@inline_kernel
def _put_nested(data: Array, at: int, stop: int, out: Array, size: int) -> int:
    """Spelled one way, whatever its writer's spacing: {"a": [1, "b"]}."""
    while at < stop:
        byte = byte_at(data, at)
        if byte <= SPACE:
            at += 1
        elif byte == QUOTE:
            out[size] = QUOTE
            at, size = _put_text(data, at + 1, out, size + 1, np.True_)
            out[size] = QUOTE
            at, size = at + 1, size + 1
        elif byte in (COMMA, COLON):
            out[size], out[size + 1] = byte, SPACE
            at, size = at + 1, size + 2
        elif byte | LOWER in (OPEN_OBJECT, CLOSE_OBJECT):
            out[size] = byte
            at, size = at + 1, size + 1
        else:
            after, text_stop, kind = skip_bare(data, at)
            if kind == NULL:
                out[size] = _NULL_WORD
                size += 4
            else:
                size = _copy(data, at, text_stop, out, size)
            at = after
    return size


@kernel
def _gather(
    data: Array,
    tape: Array,
    nodes: Array,
    slots: Array,
    starts: Array,
    out: Array,
    offsets: Array,
    kinds: Array,
    lengths: Array,
) -> None:
    """Write each node's text from its place in `starts`, and the rest from that in `slots`.

    A write to `out` spoils the seven bytes after it. What becomes text gets the kind PLAIN, or
    EXPONENT. Of a key given twice, the first counts.
    """
    # For each node: its values so far, its slots and bytes written, and its list's slot.
    state = np.zeros((len(nodes), 4), np.int64)
    for entry in range(len(tape)):
        node, kind = tape[entry, 0], tape[entry, 1]
        start, stop = np.int64(tape[entry, 2]).item(), np.int64(tape[entry, 3]).item()
        state[node, 0] += 1
        table = nodes[node, TABLE]
        if table == node != ROOT:
            lengths[state[node, 3]] += 1
        row, used = state[table, 0] - 1, state[node, 2]
        if state[node, 1] > row:
            if kind == LIST and _is_entered(nodes, node, kind):  # its items need their list
                kinds[slots[node] + row] = LIST
            continue
        for missed in range(state[node, 1], row + 1):
            offsets[slots[node] + missed] = used
        slot, size = slots[node] + row, starts[node] + used
        if nodes[node, ITEMS] != UNWANTED:
            state[nodes[node, ITEMS], 3], lengths[slot] = slot, 0
        if kind in (PLAIN, EXPONENT):
            size = _copy(data, start, stop, out, size)
        elif kind == ESCAPED:
            size, kind = _put_text(data, start, out, size, np.False_)[1], PLAIN
        elif kind != NULL and not _is_entered(nodes, node, kind):
            size, kind = _put_nested(data, start, stop, out, size), PLAIN
        kinds[slot], state[node, 1], state[node, 2] = kind, row + 1, size - starts[node]
    for node in range(len(nodes)):
        for slot in range(slots[node] + state[node, 1], slots[node + 1]):
            offsets[slot] = state[node, 2]
