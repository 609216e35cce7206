"""Parquet rows as JSON Lines, so that a file written again with more rows is seen to have grown."""

import io
from collections.abc import Iterator
from typing import IO, Any

import polars as pl


def parquet_lines(file: IO[bytes]) -> Iterator[bytes]:
    from pyarrow import parquet

    for batch in parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(4096):
        lines, frame = io.BytesIO(), pl.DataFrame(batch)
        pl.DataFrame([_without_bytes(column) for column in frame]).write_ndjson(lines)
        yield lines.getvalue()


def _without_bytes(column: pl.Series) -> pl.Series:
    """Older writers store text as bytes. A column of other bytes, such as UUIDs, becomes digits."""
    if isinstance(column.dtype, pl.BaseExtension):
        column = column.ext.storage()
    if column.dtype == pl.Struct:
        fields = map(_without_bytes, column.struct.unnest())
        return pl.DataFrame(list(fields)).to_struct(column.name)
    try:
        return column.cast(_text_for_bytes(column.dtype))
    except pl.exceptions.ComputeError:
        if column.dtype == pl.Binary:
            return column.bin.encode("hex")
        return pl.Series(column.name).clear(len(column))


def _text_for_bytes(dtype: Any) -> Any:
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _text_for_bytes(field.dtype) for field in dtype.fields})
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_text_for_bytes(dtype.inner))
    if isinstance(dtype, pl.Map):
        return pl.Map(_text_for_bytes(dtype.key), _text_for_bytes(dtype.value))
    return pl.String if dtype == pl.Binary else dtype
