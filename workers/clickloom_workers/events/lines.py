"""Where the lines of a buffer lie, and which of them are not UTF-8."""

from itertools import pairwise

import numpy as np
import polars as pl

from clickloom_models.jit import Array


def line_bounds(data: bytes) -> Array:
    """Line `i` is `data[bounds[i]:bounds[i + 1]]`, with its newline."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
    return np.concatenate([[0], ends])


def is_utf8(data: bytes) -> bool:
    """Polars checks many times faster than Python decodes."""
    try:
        if not data.isascii():
            pl.Series([data], dtype=pl.Binary).cast(pl.String)
    except pl.exceptions.ComputeError:
        return False
    return True


def invalid_utf8(data: bytes, bounds: Array) -> list[int]:
    if is_utf8(data):
        return []
    lines = enumerate(data[start:stop] for start, stop in pairwise(bounds.tolist()))
    return [at for at, line in lines if line.decode(errors="ignore").encode() != line]
