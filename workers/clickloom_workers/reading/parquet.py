"""Parquet rows as JSON Lines, so that a file written again with more rows is seen to have grown."""

import io
from collections.abc import Iterator
from typing import IO, Any

import polars as pl

_BATCH_ROWS = 4096
_BATCH_BYTES = 8 << 20


def parquet_lines(file: IO[bytes]) -> Iterator[bytes]:
    from pyarrow import parquet

    reader = parquet.ParquetFile(file, buffer_size=1 << 20)
    groups = map(reader.metadata.row_group, range(reader.num_row_groups))
    row_bytes = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
    for batch in reader.iter_batches(
        1 + _BATCH_BYTES // max(row_bytes, _BATCH_BYTES // _BATCH_ROWS)
    ):
        lines, frame = io.BytesIO(), pl.DataFrame(batch)
        pl.DataFrame([_without_bytes(column) for column in frame]).write_ndjson(lines)
        yield lines.getvalue()


def _without_bytes(column: pl.Series) -> pl.Series:
    """Older writers store text as bytes. Other bytes, such as UUIDs, become digits."""
    if isinstance(column.dtype, pl.BaseExtension):
        column = column.ext.storage()
    if column.dtype == pl.Struct:
        fields = map(_without_bytes, column.struct.unnest())
        return pl.DataFrame(list(fields)).to_struct(column.name)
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
