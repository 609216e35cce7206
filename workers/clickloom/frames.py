"""Data frames as the jobs take them. Events go through Parquet in memory, so they read as files."""

import io
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from os.path import expanduser
from typing import Any

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clickloom_featurestore.storage.keys import as_text
from clickloom_models.errors import ClickloomError
from clickloom_workers.reading.inputs import Input


def to_arrow(frame: Any, name: str = "frame") -> pa.Table:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        frame = frame.lazy().cast({pl.Int128: pl.String, pl.UInt128: pl.String}).collect()
        if objects := frame.select(pl.col(pl.Object)).columns:  # Arrow would get their addresses
            raise ClickloomError(f"{name}: {objects[0]} holds Python objects. Convert it to text.")
        return frame.to_arrow(compat_level=pl.CompatLevel.oldest())
    if isinstance(frame, pd.DataFrame):
        table = _from_pandas(frame, name)
    elif hasattr(frame, "__arrow_c_stream__") and not isinstance(frame, pd.Series | pl.Series):
        table = pa.table(frame)
    else:
        raise TypeError(f"Expected a pandas, Polars or Arrow table, not {type(frame).__name__}.")
    if twice := [each for each in table.column_names if table.column_names.count(each) > 1]:
        raise ClickloomError(f"{name} has two columns named {twice[0]}. Drop or rename one.")
    return table


def to_polars(frame: Any, name: str = "frame") -> pl.DataFrame:
    return pl.DataFrame(to_arrow(frame, name))


def to_inputs(sources: Sequence[Any]) -> list[str | Input]:
    """Frames and paths, given singly or in lists, and frames by name in a mapping."""
    listed = [
        each
        for source in sources
        for each in (source if isinstance(source, list | tuple) else [source])
    ]
    if not listed:
        raise ClickloomError("There is nothing to read. Give a data frame or a path.")
    inputs: list[str | Input] = []
    for number, source in enumerate(listed, 1):
        if isinstance(source, str | PathLike):
            inputs.append(expanduser(source))  # noqa: PTH111 (Path would change a URL)
        elif isinstance(source, Mapping):
            # "clicks-frame" matches input.click_files, as clicks.parquet does.
            inputs += [_as_parquet(frame, f"{name}-frame") for name, frame in source.items()]
        else:
            inputs.append(_as_parquet(source, f"frame {number}" if len(listed) > 1 else "frame"))
    return inputs


def _as_parquet(frame: Any, name: str) -> Input:
    file = io.BytesIO()
    try:
        pq.write_table(to_arrow(frame, name), file, compression="lz4", write_statistics=False)
    except pa.ArrowNotImplementedError as error:
        raise ClickloomError(f"{name} cannot be read: {error}. Drop that column.") from None
    return Input(name, partial(io.BytesIO, file.getvalue()), is_local_file=True)


def _from_pandas(frame: pd.DataFrame, name: str) -> pa.Table:
    """A named index, such as `timestamp`, counts as a column."""
    if levels := [each for each in frame.index.names if each is not None and each not in frame]:
        frame = frame.reset_index(levels)
    columns = [_from_series(column, name) for _, column in frame.items()]
    return pa.table(columns, names=list(map(str, frame.columns)))


def _from_series(column: pd.Series, name: str) -> pa.Array:
    if isinstance(column.dtype, pd.SparseDtype | pd.CategoricalDtype):
        column = column.astype(object)
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        if not column.map(pd.api.types.is_scalar).all() or isinstance(error, UnicodeError):
            raise ClickloomError(
                f"{name}: {column.name} cannot be read ({error}). Convert it to text, or drop it."
            ) from None
    # Mixed types, as in [1, 2, "top"], become text. Each row is then validated on its own.
    return pa.array([None if pd.isna(value) else as_text(value) for value in column], pa.string())
