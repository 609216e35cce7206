"""Columns of text, tidied and turned into numbers.

A call through Polars' query engine costs as much as reading fifty records, so each is made only
where a column needs it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from clickloom_models.hashing import hash_strings
from clickloom_models.jit import Array, kernel
from clickloom_models.strings import Strings
from clickloom_workers.events.limits import MAX_TEXT_BYTES

_SPACE, _OPEN_LIST, _OPEN_OBJECT, _PLUS = b" [{+"
# How the JSON parser renders an object or a list where text was expected.
_NESTED = r'^(\{\}|\[\]|\{".*": .*\}|\[["{].*\]|\[\d+(, \d+)*\])$'
# How a spreadsheet or a data frame writes a long number, without its last digits.
_ROUNDED = r"^-?\d([.,]\d+)?[eE]\+\d\d$"
# The bytes that the UTF-8 of a space beyond ASCII can start with.
_LATIN, _FIRST_WIDE, _LAST_WIDE = 0xC2, 0xE1, 0xE3


@kernel
def _survey(offsets: Array, data: Array) -> tuple[int, int, bool, bool, bool]:
    """The longest length, how many are empty, and if any may be padded, nested or rounded."""
    longest = empty = 0
    padded = listed = exponent = False
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        longest = max(longest, stop - start)
        if start == stop:
            empty += 1
            continue
        listed |= data[start] == _OPEN_LIST or data[start] == _OPEN_OBJECT
        exponent |= stop - start > 4 and data[stop - 3] == _PLUS
        last = stop - 1
        while data[last] & 0xC0 == 0x80:
            last -= 1
        for byte in (data[start], data[last]):
            padded |= byte <= _SPACE or byte == _LATIN or _FIRST_WIDE <= byte <= _LAST_WIDE
    return longest, empty, padded, listed, exponent


def _arrow(column: pl.Series) -> pa.Array:
    return column.to_arrow(compat_level=pl.CompatLevel.oldest())


def _strings(column: pl.Series | pa.Array) -> Strings:
    array = _arrow(column) if isinstance(column, pl.Series) else column.cast(pa.large_binary())
    return Strings.of_arrow(array)


class Tidied(NamedTuple):
    column: pl.Series
    # The numbers of the rows with each fault.
    too_long: list[int]
    nested: list[int]
    rounded: list[int]


def tidy(column: pl.Series, *, may_be_list: bool, is_id: bool) -> Tidied:
    """Strip the values and make empty ones null."""
    strings = _strings(column)
    longest, empty, padded, listed, exponent = _survey(strings.offsets, strings.data)
    too_long = []
    if longest > MAX_TEXT_BYTES:
        over = np.diff(strings.offsets) > MAX_TEXT_BYTES
        column, too_long = column.set(pl.Series(over), None), np.flatnonzero(over).tolist()
    nested = column.str.contains(_NESTED).arg_true().to_list() if is_id and listed else []
    rounded = column.str.contains(_ROUNDED).arg_true().to_list() if is_id and exponent else []
    if padded:
        column = column.str.strip_chars()
    if may_be_list and (listed or padded):
        column = _join_lists(column)
    if padded or listed or empty > column.null_count():
        column = column.replace("", None)
    return Tidied(column, too_long, nested, rounded)


def _join_lists(column: pl.Series) -> pl.Series:
    text = pl.first()
    items = text.str.strip_chars("[]").str.split(",")
    items = items.list.eval(pl.element().str.strip_chars(" \"'")).list.sort().list.join(",")
    is_list = text.str.starts_with("[") & text.str.ends_with("]")
    return column.to_frame().select(pl.when(is_list).then(items).otherwise(text)).to_series()


def given(column: pl.Series | None, rows: int) -> Array:
    if column is None or not column.null_count():
        return np.full(rows, column is not None)
    array = column.to_arrow(compat_level=pl.CompatLevel.newest())
    bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return bits[array.offset : array.offset + rows].view(np.bool_)


def hashes(column: pl.Series | pa.Array | None, rows: int) -> Array:
    return np.zeros(rows, np.uint64) if column is None else hash_strings(_strings(column))


def coded(column: pl.Series | None, rows: int, code: Callable[[str], int], missing: int) -> Array:
    """For a column with few distinct values: `code` is called once for each."""
    if column is None:
        return np.full(rows, missing)
    encoded = _arrow(column).dictionary_encode(null_encoding="encode")
    codes = [missing if text is None else code(text) for text in encoded.dictionary.to_pylist()]
    return np.array(codes, np.int64)[np.frombuffer(encoded.indices.buffers()[1], np.int32, rows)]
