"""The kinds of file that `export` writes, chosen by the file's name."""

import gzip
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import IO, Any

import polars as pl
import pyarrow.parquet as pq

from clickloom_models.errors import ClickloomError

Writer = Callable[[Iterator[pl.DataFrame], Path], None]
# Apostrophes in front count too, so that taking one off again is never ambiguous.
_FORMULA = r"^'*(\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER = r"^[+-][0-9]+(\.[0-9]+)?$"


def _write_parquet(frames: Iterator[pl.DataFrame], path: Path) -> None:
    first = next(frames)
    texts = [name for name, kind in first.schema.items() if kind == pl.String]
    options = {"use_dictionary": texts, "write_statistics": ["timestamp"], "compression": "lz4"}
    oldest = pl.CompatLevel.oldest()
    with pq.ParquetWriter(path, first[:0].to_arrow(compat_level=oldest).schema, **options) as file:
        for frame in chain([first], frames):
            file.write_table(frame.to_arrow(compat_level=oldest))


def _write_csv(separator: str, frame: pl.DataFrame, file: IO[bytes], is_first: bool) -> None:
    """Queries are typed by strangers, so none may reach a spreadsheet as a formula."""
    text = pl.col(pl.String)
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_SIGNED_NUMBER)
    safe = frame.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep())
    safe.write_csv(file, include_header=is_first, separator=separator, quote_style="non_numeric")


def _write_json_lines(frame: pl.DataFrame, file: IO[bytes], is_first: bool) -> None:
    frame.write_ndjson(file)


def _write_text(
    write: Callable[..., None], opener: Any, frames: Iterator[pl.DataFrame], path: Path
) -> None:
    time = pl.col("timestamp").dt.strftime("%FT%T%.6fZ")
    with opener(path, "wb") as file:
        for number, frame in enumerate(frames):
            buffer = BytesIO()  # Polars would write past the compressor, to its file
            write(frame.with_columns(time), buffer, number == 0)
            file.write(buffer.getbuffer())


_TEXT_FORMATS: dict[str, Callable[..., None]] = {
    ".csv": partial(_write_csv, ","),
    ".tsv": partial(_write_csv, "\t"),
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
}


def writer_for(path: Path) -> Writer:
    name = Path(path.name.lower())
    if name.suffix in ("", ".parquet", ".parq", ".pq"):
        return _write_parquet
    is_gzip = name.suffix == ".gz"
    if write := _TEXT_FORMATS.get(Path(name.stem).suffix if is_gzip else name.suffix):
        return partial(_write_text, write, partial(gzip.open, compresslevel=1) if is_gzip else open)
    raise ClickloomError(
        f"Cannot write {path}: export does not know that kind of file. "
        "End the name in .parquet, or in .csv, .tsv or .jsonl, with or without .gz."
    )
