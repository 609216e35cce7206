"""A pandas or Polars frame as arrays. It goes through Arrow: Polars hangs in a forked process."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from clickloom_models.errors import ClickloomError
from clickloom_models.hashing import combine_each, hash_strings
from clickloom_models.jit import Array
from clickloom_models.strings import Strings
from clickloom_models.text.tokens import AdTexts, TextColumn


def _column(frame: Any, name: str) -> pa.Array:
    if name not in frame.columns:
        return pa.nulls(len(frame))
    if isinstance(frame, pl.DataFrame):
        return frame[name].to_arrow(compat_level=pl.CompatLevel.oldest())
    column = pa.array(frame[name], from_pandas=True)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def read_texts(frame: Any) -> tuple[AdTexts, Array]:
    """The words, and for each row one hash of its query, title and description."""
    names = set(getattr(frame, "columns", ()))
    if "query" not in names or names.isdisjoint(("title", "description")):
        raise ClickloomError(
            "X lacks the texts. Give a pandas or Polars frame with the column query, and title or "
            "description."
        )
    columns, hashes = [], np.ones(len(frame), np.uint64)
    for name in ("query", "title", "description"):
        texts = _column(frame, name).cast(pa.large_string()).fill_null("").dictionary_encode()
        distinct = Strings.of_arrow(texts.dictionary)
        index = texts.indices.to_numpy(zero_copy_only=False, writable=True)
        columns.append(TextColumn.of_distinct(distinct, index))
        # An empty text hashes to 0, which would make the row's hash 0.
        hashes = combine_each(hashes, np.maximum(hash_strings(distinct), np.uint64(1))[index])
    return AdTexts(*columns), hashes


def read_positions(frame: Any) -> Array:
    if "position" not in frame.columns:
        return np.ones(len(frame), np.int32)
    try:
        numbers = _column(frame, "position").cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowException as error:
        raise ClickloomError(f"X has an invalid position ({error}). Count from 1.") from error
    if not (valid := (numbers >= 1) & (numbers < 2**31)).all():
        row = valid.argmin()
        raise ClickloomError(f"X row {row} has no valid position. Count positions from 1.")
    return numbers.astype(np.int32)


def read_times_us(frame: Any) -> Array:
    """float64: NaN where `timestamp` is null, absent, or not a column of datetimes."""
    kind = frame["timestamp"].dtype if "timestamp" in frame.columns else None
    if not isinstance(kind, pl.Datetime) and getattr(kind, "kind", "") != "M":
        return np.full(len(frame), np.nan)
    times = _column(frame, "timestamp").to_numpy(zero_copy_only=False)
    return (times.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "us")
