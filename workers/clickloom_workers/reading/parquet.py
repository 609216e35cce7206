"""Parquet rows as columns, and the hashes and JSON by which a file is known."""

import io
from collections.abc import Iterable, Iterator
from typing import IO, Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from clickloom_featurestore.storage.keys import as_text
from clickloom_models.hashing import combine_each, hash_strings
from clickloom_models.jit import Array
from clickloom_models.strings import Strings
from clickloom_workers.events.json_records import TOO_MANY_VALUES
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.limits import MAX_VALUES
from clickloom_workers.events.records import Parsed
from clickloom_workers.events.texts import finite_times, hashes

HASH_BYTES = 8
BATCH_ROWS = 1 << 14
_BATCH_BYTES = 8 << 20
_AS_JSON = msgspec.json.Encoder(decimal_format="number").encode


def parquet_batches(file: IO[bytes], most_rows: int = BATCH_ROWS) -> Iterator[pl.DataFrame]:
    from pyarrow import parquet

    reader = parquet.ParquetFile(file, buffer_size=1 << 20, coerce_int96_timestamp_unit="us")
    groups = map(reader.metadata.row_group, range(reader.num_row_groups))
    row_bytes = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
    rows = min(1 + _BATCH_BYTES // max(row_bytes, 1), most_rows, BATCH_ROWS)
    # Arrow's threads would cost more CPU time than the reading.
    for batch in reader.iter_batches(rows, use_threads=False):
        yield pl.DataFrame(list(map(_series, batch.columns, batch.schema.names, strict=True)))


def instants_in(file: IO[bytes]) -> set[str]:
    """The paths of its INT96 columns, in which Spark and Hive store instants with no zone."""
    from pyarrow import parquet

    return {c.path for c in parquet.read_metadata(file).schema if c.physical_type == "INT96"}


def _in_utc(column: pl.Series, paths: set[str]) -> pl.Series:
    if column.dtype == pl.Struct:
        inner = {path.removeprefix(f"{column.name}.") for path in paths}
        fields = [_in_utc(each, inner) for each in column.struct.unnest()]
        return pl.DataFrame(fields).to_struct(column.name)
    return column.dt.replace_time_zone("UTC") if column.name in paths else column


def _series(column: pa.Array, name: str) -> pl.Series:
    """Polars has no zones such as +05:30, and no 256-bit decimals. Those become JSON text."""
    if (getattr(column.type, "tz", None) or "").endswith((":30", ":45")):
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    if "decimal256" not in str(column.type):
        return pl.Series(name, column)
    spell = _AS_JSON if column.type.num_fields else as_text
    return pl.Series(name, map(as_text, map(spell, column.to_pylist())), pl.String)


def parse_rows(
    rows: pl.DataFrame, first: int, layout: Layout, instants: set[str]
) -> Iterator[Parsed]:
    columns = [_in_utc(c, instants) if instants else c for c in rows if layout.reads(c.name)]
    numbers, over = np.arange(len(rows)) + first, np.zeros(len(rows), bool)
    for column in (each for each in columns if each.dtype == pl.List):
        over |= column.list.len().fill_null(0).to_numpy() > MAX_VALUES
    faults = dict.fromkeys(numbers[over].tolist(), TOO_MANY_VALUES)
    kept = {each.name: each.filter(~over) if faults else each for each in columns}
    yield Parsed(numbers[~over].tolist(), kept, faults)


def row_as_json(rows: pl.DataFrame, first: int, number: int) -> bytes:
    return as_json_lines(rows.slice(number - first, 1)).rstrip()


def as_json_lines(rows: pl.DataFrame) -> bytes:
    pl.DataFrame(list(map(_without_bytes, rows))).write_ndjson(lines := io.BytesIO())
    return lines.getvalue()


def row_hashes(rows: pl.DataFrame) -> Array:
    """These identify ingested files. Encodings, column order and all-null columns do not matter."""
    return _sum_by_name((_hashes(each.alias("")) for each in rows), rows.columns, len(rows))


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
        column = column.cast(pl.Datetime("us"), strict=False) if dtype == pl.Datetime else column
        numbers = column.to_physical().fill_null(0).to_numpy()
        found = numbers.astype(np.float64 if dtype.is_float() else np.int64).view(np.uint64) + 1
    else:
        lines = as_json_lines(column.to_frame()).splitlines(keepends=True)
        found = hashes(pl.Series(lines, dtype=pl.Binary), rows)
    return found * column.is_not_null().to_numpy()


def _without_bytes(column: pl.Series) -> pl.Series:
    """Older writers store text as bytes. Other bytes, such as UUIDs, become digits."""
    if isinstance(column.dtype, pl.BaseExtension):
        column = column.ext.storage()
    column = finite_times(column)
    if column.dtype == pl.Struct:
        fields = map(_without_bytes, column.struct.unnest())
        return pl.DataFrame(list(fields)).to_struct(column.name)
    if isinstance(column.dtype, pl.Map) and column.dtype.key != pl.String:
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
