"""Columns of any type as text, tidied and turned into numbers.

A call through Polars' query engine costs as much as reading fifty records, so each is made only
where a column needs it.
"""

from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from clickloom_featurestore.storage.keys import as_text
from clickloom_models.hashing import hash_strings
from clickloom_models.jit import Array, kernel
from clickloom_models.strings import Strings
from clickloom_workers.events.records import Column

# Starts the JSON of an object or list that stands where text should.
NESTED = "\0\0"
NO_TEXT = pl.Series(dtype=pl.String)
# What `survey` finds that some texts of a column may be.
PADDED, BRACKETED, DECIMAL = 1, 2, 4

_SPACE, _OPEN_LIST, _OPEN_OBJECT, _PLUS, _POINT, _ZERO = b" [{+.0"
# The bytes that the UTF-8 of a space beyond ASCII can start with.
_LATIN, _FIRST_WIDE, _LAST_WIDE = 0xC2, 0xE1, 0xE3
_LAST_DAY = 3_000_000
_CAST_TO_TEXT = (pl.String, pl.Boolean, pl.Categorical, pl.Enum, pl.Date, pl.Null)


def to_texts(column: Column, *, joins_lists: bool = False) -> pl.Series:
    """Each value as `as_text` spells it."""
    if isinstance(column, pl.Series):
        column = column.ext.storage() if isinstance(column.dtype, pl.BaseExtension) else column
        if isinstance(column.dtype, pl.Datetime):  # as in JSON, since generated ids depend on it
            form = "%FT%T%.f%:z" if column.dtype.time_zone else "%F %T%.f"
            return finite_times(column).dt.to_string(form)
        column = finite_times(column)
        if column.dtype in _CAST_TO_TEXT or column.dtype.is_integer():
            return column.cast(pl.String)
        column = list(column.to_numpy()) if column.dtype == pl.Float32 else column.to_list()
    with suppress(TypeError, ValueError, OverflowError):  # unless the types are mixed
        if type(next(filter(None, column), "")) is str:
            return pl.Series(column, dtype=pl.String)
    texts = [
        str(each) if type(each) is int else each if each is None else _text(each, joins_lists)
        for each in column
    ]
    return pl.Series(texts, dtype=pl.String)


def finite_times(column: pl.Series) -> pl.Series:
    """Some databases write infinity, which has no text. It becomes null."""
    if column.dtype not in (pl.Date, pl.Datetime):
        return column
    days = column.cast(pl.Date, strict=False).to_physical()
    return column.set((days.abs() > _LAST_DAY).fill_null(True), None)


def _text(value: Any, joins_lists: bool) -> str:
    if type(value) is list and (joins_lists or not value):
        is_nested = not {dict, list, tuple}.isdisjoint(map(type, value))
    else:
        is_nested = isinstance(value, dict | list | tuple)
    return (
        NESTED + msgspec.json.encode(value, enc_hook=str).decode() if is_nested else as_text(value)
    )


@kernel
def _survey(offsets: Array, data: Array) -> tuple[int, int, int]:
    longest = empty = found = 0
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        longest = max(longest, stop - start)
        if start == stop:
            empty += 1
            continue
        first, last = data[start], stop - 1
        found |= BRACKETED * (first in (_OPEN_LIST, _OPEN_OBJECT, 0))
        found |= DECIMAL * (
            stop - start > 4 and (data[stop - 3] == _PLUS or data[start + 1] == _POINT)
        )
        while last > start and (data[last] & 0xC0 == 0x80 or data[last] == _ZERO):
            last -= 1
        found |= DECIMAL * (data[last] == _POINT)
        for byte in (first, data[last]):
            found |= PADDED * (
                byte <= _SPACE or byte == _LATIN or _FIRST_WIDE <= byte <= _LAST_WIDE
            )
    return longest, empty, found


def survey(column: pl.Series) -> tuple[int, int, int]:
    """The longest text's bytes, how many are empty or null, and flags from their first and last."""
    return _survey(*Strings.of_arrow(arrow(column)))


def join_lists(column: pl.Series) -> pl.Series:
    """A list written in a cell, as in `['b', 'a']`, becomes its sorted items."""
    text = pl.first()
    items = text.str.strip_chars("[]").str.split(",")
    items = items.list.eval(pl.element().str.strip_chars(" \"'")).list.sort().list.join(",")
    is_list = text.str.starts_with("[") & text.str.ends_with("]")
    return column.to_frame().select(pl.when(is_list).then(items).otherwise(text)).to_series()


def arrow(column: pl.Series) -> pa.Array:
    return column.to_arrow(compat_level=pl.CompatLevel.oldest())


def given(column: pl.Series, rows: int) -> Array:
    if not column.null_count():
        return np.ones(rows, np.bool_)
    array = column.to_arrow(compat_level=pl.CompatLevel.newest())
    bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return bits[array.offset : array.offset + rows].view(np.bool_)


def hashes(column: pl.Series | None, rows: int) -> Array:
    return np.zeros(rows, np.uint64) if column is None else hash_strings(Strings.of_column(column))
