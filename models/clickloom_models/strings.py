"""Columns of text as kernels take them."""

from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import polars as pl

from clickloom_models.jit import Array

if TYPE_CHECKING:
    import pyarrow as pa


class Strings(NamedTuple):
    """String `i` is the UTF-8 in `data[offsets[i]:offsets[i + 1]]`. A missing one is empty.

    Both arrays are always read-only, so that each kernel is compiled for one type.
    """

    offsets: Array
    data: Array

    @classmethod
    def of(cls, texts: Iterable[str | None]) -> Self:
        encoded = [text.encode(errors="replace") if text else b"" for text in texts]
        offsets = np.fromiter(accumulate(map(len, encoded), initial=0), np.int64, len(encoded) + 1)
        offsets.flags.writeable = False
        return cls(offsets, np.frombuffer(b"".join(encoded), np.uint8))

    @classmethod
    def of_column(cls, column: pl.Series) -> Self:
        if column.null_count() == len(column):
            offsets = np.frombuffer(bytes(8 * len(column) + 8), np.int64)
            return cls(offsets, np.frombuffer(b"", np.uint8))
        filled = column.fill_null("") if column.null_count() else column
        return cls.of_arrow(filled.to_arrow(compat_level=pl.CompatLevel.oldest()))

    @classmethod
    def of_arrow(cls, array: pa.Array) -> Self:
        """Over the buffers of an array with 64-bit offsets."""
        _, bounds, data = (memoryview(buffer or b"").toreadonly() for buffer in array.buffers())
        offsets = np.frombuffer(bounds, np.int64, len(array) + 1, 8 * array.offset)
        return cls(offsets, np.frombuffer(data, np.uint8))
