"""Parquet rows to columns. A value reads as it would if its row were written as JSON."""

import io
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import IO, Any

import numpy as np
import polars as pl
import pyarrow as pa

from clickloom_models.hashing import combine_each, hash_strings
from clickloom_models.jit import Array
from clickloom_models.strings import Strings
from clickloom_workers.events.faults import Faults
from clickloom_workers.events.json_lines import read_lines
from clickloom_workers.events.json_values import JsonValues, Values
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.limits import MAX_RECORD_BYTES
from clickloom_workers.events.lines import line_bounds
from clickloom_workers.events.nested_fields import NestedFields
from clickloom_workers.events.records import Records
from clickloom_workers.events.texts import hashes

BATCH_ROWS = 1 << 14
_BATCH_BYTES = 8 << 20
# Rows are written as JSON this many at a time, for the dead letters.
_NEIGHBOURS = 64
_TEXT = (pa.string(), pa.large_string())
_PLAIN = pl.selectors.by_dtype(pl.String, pl.Boolean, pl.Categorical) | pl.selectors.integer()


def parquet_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    from pyarrow import parquet

    reader = parquet.ParquetFile(file, buffer_size=1 << 20)
    groups = map(reader.metadata.row_group, range(reader.num_row_groups))
    row_bytes = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
    rows = min(1 + _BATCH_BYTES // max(row_bytes, 1), BATCH_ROWS)
    # Arrow's threads would cost more CPU time than the reading.
    return reader.iter_batches(rows, use_threads=False)


def as_json_lines(rows: pa.RecordBatch | pl.DataFrame) -> bytes:
    lines = io.BytesIO()
    pl.DataFrame([_without_bytes(column) for column in pl.DataFrame(rows)]).write_ndjson(lines)
    return lines.getvalue()


class ParquetRows:
    """Columns of text and whole numbers are taken as they are, and the others through JSON."""

    def __init__(self, layout: Layout) -> None:
        self.fields = NestedFields(layout)
        self._use_of = cache(self.fields.use_of)
        self._json = JsonValues(self._use_of)

    def read(self, rows: pa.RecordBatch) -> Records:
        @lru_cache(1)
        def lines(first: int) -> list[bytes]:
            return as_json_lines(rows.slice(first, _NEIGHBOURS)).splitlines()

        def raw(number: int) -> bytes:
            return lines(number - number % _NEIGHBOURS)[number % _NEIGHBOURS][:MAX_RECORD_BYTES]

        wanted = [at for at, name in enumerate(rows.schema.names) if self._use_of((name,))]
        frame = pl.DataFrame(rows.select(wanted))
        plain = frame.select(_PLAIN.cast(pl.String))
        numbers, values, faults = np.arange(len(rows)), Values(len(rows), {}, {}), Faults()
        if plain.width < frame.width:
            data = as_json_lines(frame.drop(plain.columns))
            numbers, values, faults = read_lines(self._json, data, line_bounds(data))
        for column in plain:
            values.texts[column.name,] = column[numbers] if faults else column
        columns, ad_counts, ads = self.fields.read(values)
        return Records(len(rows), numbers, columns, faults, raw, ad_counts, ads)


def row_hashes(rows: pa.RecordBatch) -> Array:
    """These identify ingested files. Encodings, column order and all-null columns do not matter."""
    columns = (
        hashes(each, len(rows)) if each.type in _TEXT else _hashes(pl.Series(each))
        for each in rows.columns
    )
    return _sum_by_name(columns, rows.schema.names, len(rows))


def _sum_by_name(columns: Iterable[Array], names: list[str], rows: int) -> Array:
    total = np.zeros(rows, np.uint64)
    for column, name in zip(columns, hash_strings(Strings.of(names)), strict=True):
        total += combine_each(column, np.full(rows, name))
    return total


def _hashes(column: pl.Series) -> Array:
    """A null hashes to 0."""
    dtype, rows = column.dtype, len(column)
    if column.null_count() == rows:
        return np.zeros(rows, np.uint64)
    if dtype in (pl.String, pl.Binary):
        return hashes(column, rows)
    if dtype in (pl.Categorical, pl.Enum, pl.Decimal, pl.Boolean):
        return hashes(column.cast(pl.String), rows)
    if dtype == pl.Struct:
        return _sum_by_name(map(_hashes, column.struct.unnest()), column.struct.fields, rows)
    if dtype == pl.List:
        ends = column.list.len().cast(pl.Int64).fill_null(0).to_numpy().cumsum()
        starts = np.concatenate([[0], ends[:-1]])
        places = np.arange(1, ends[-1] + 1) - np.repeat(starts, ends - starts)
        items = _hashes(column.explode(empty_as_null=False, keep_nulls=False))
        sums = np.append(np.uint64(0), combine_each(items, places.view(np.uint64)).cumsum())
        return sums[ends] - sums[starts]
    if dtype.is_numeric() or dtype.is_temporal():
        column = column.dt.cast_time_unit("us") if dtype == pl.Datetime else column
        numbers = column.to_physical().fill_null(0).to_numpy()
        found = numbers.astype(np.float64 if dtype.is_float() else np.int64).view(np.uint64) + 1
    else:
        data = as_json_lines(column.to_frame())
        bounds = line_bounds(data)
        bounds.flags.writeable = False
        found = hash_strings(Strings(bounds, np.frombuffer(data, np.uint8)))
    return found * column.is_not_null().to_numpy()


def _without_bytes(column: pl.Series) -> pl.Series:
    """Older writers store text as bytes. Other bytes, such as UUIDs, become digits."""
    if isinstance(column.dtype, pl.BaseExtension):
        column = column.ext.storage()
    if column.dtype == pl.Struct:
        fields = map(_without_bytes, column.struct.unnest())
        return pl.DataFrame(list(fields)).to_struct(column.name)
    if isinstance(column.dtype, pl.Map) and column.dtype.key.is_numeric():
        column = column.map.entries()
    try:
        return column.cast(_text_for_bytes(column.dtype))
    except pl.exceptions.ComputeError:
        # One value must not decide how its neighbours are read.
        if column.dtype == pl.Binary:
            return column.map_elements(_text_or_digits, pl.String)
        if isinstance(column.dtype, pl.List):
            inner = _text_for_bytes(column.dtype.inner)
            return column.list.eval(
                pl.element().map_batches(_without_bytes, inner, is_elementwise=True)
            )
        return pl.Series(column.name).clear(len(column))


def _text_or_digits(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def _text_for_bytes(dtype: Any) -> Any:
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _text_for_bytes(field.dtype) for field in dtype.fields})
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_text_for_bytes(dtype.inner))
    if isinstance(dtype, pl.Map):
        return pl.Map(_text_for_bytes(dtype.key), _text_for_bytes(dtype.value))
    return pl.String if dtype == pl.Binary else dtype
