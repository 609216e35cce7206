"""CSV and TSV to columns, with each bad row set aside."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_workers.reading.faults import NEW_HEADER, NOT_UTF8, TOO_LARGE, Fault, Faults, quoted
from clickloom_workers.reading.layouts import Layout, fold
from clickloom_workers.reading.limits import MAX_COLUMNS, MAX_RECORD_BYTES
from clickloom_workers.reading.records import Columns, Records

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 50
# How databases and data frames write a missing value. In free text, only the first two are.
_NULLS = ("", "\\N", "NULL", "null", "NaN", "nan", "None", "N/A", "#N/A", "NA", "<NA>")
_FREE_TEXT = ("query", "title", "description", "bid_term", "geo")
_UNDECODED = re.compile("[\udc80-\udcff]")

csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_RECORD_BYTES))


@dataclass(frozen=True, slots=True)
class Header:
    names: list[str]
    delimiter: str
    # The lines up to its end, with any title above it.
    lines: int
    # The columns that each of our fields is read from.
    found: dict[str, list[int]]


def find_header(name: str, head: bytes, layout: Layout) -> Header:
    """Of the first lines and the usual delimiters, the pair that names most of our fields."""
    lines = head.decode("utf-8-sig", "replace").split("\n")[:_HEADER_WITHIN_LINES]
    if max(map(lines[0].count, _DELIMITERS)) >= MAX_COLUMNS:
        raise ClickloomError(
            f"{name} line 1 has more than the limit of {MAX_COLUMNS:,} columns. "
            "Drop the columns that are not needed."
        )
    candidates = [
        Header(names, delimiter, at + 1, _columns_of(names, layout))
        for at, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if 0 < line.count(delimiter) < MAX_COLUMNS
        for names in csv.reader(
            [line.replace("\r", " ")], delimiter=delimiter, skipinitialspace=True
        )
    ]
    if not candidates:
        raise ClickloomError(
            f"{name} is not JSON, Parquet or a table with a header: it starts with "
            f"{quoted(lines[0])}. If it is UTF-16 text, set input.encoding."
        )
    if not any(header.found for header in candidates):
        return max(candidates, key=lambda header: len(header.names))
    return max(candidates, key=lambda header: len(header.found))


def _columns_of(names: list[str], layout: Layout) -> dict[str, list[int]]:
    folded: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        folded.setdefault(fold(name), []).append(at)
    found = {
        field: [at for path in paths for at in folded.get(fold(path), [])]
        for field, paths in layout.paths.items()
    }
    return {field: list(dict.fromkeys(at)) for field, at in found.items() if at and field != "ads"}


def _misleads_arrow(data: bytes, delimiter: str) -> bool:
    """Arrow ends a row at a lone CR, and takes a quote that follows a space for text."""
    if b"\r" in data and data.count(b"\r") != data.count(b"\r\n"):
        return True
    if b'"' not in data:
        return False
    codes = np.frombuffer(data, np.uint8)
    before = np.flatnonzero(codes == ord('"')) - 1
    before = before[codes[before] == ord(" ")] - 1
    return bool(np.isin(codes[before], list(f"{delimiter} \n".encode())).any())


class Table:
    """A record's number is that of its first line."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self._names = [name.strip() for name in header.names]
        # A delimiter at the end of each line makes no column.
        self._width = max(at for at, name in enumerate(["x", *self._names]) if name)
        self._used = sorted({at for columns in header.found.values() for at in columns})
        self._lines_to_skip = header.lines
        self._unfinished = b""

    def read(self, data: bytes, *, is_last: bool) -> Records:
        """`data` is whole lines. A row that goes on past them is held for the next call."""
        data, self._unfinished = self._unfinished + data, b""
        *skipped, data = data.split(b"\n", self._lines_to_skip) if self._lines_to_skip else [data]
        self._lines_to_skip -= len(skipped)
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        bounds = np.concatenate([[0], ends])
        faults: Faults = {}
        stops: dict[int, int] = {}
        if quick := self._read_whole(data, bounds):
            numbers, frame, faults = quick
        else:
            numbers, frame = self._read_row_by_row(data, faults, stops, is_last)
        span = len(ends) - self._unfinished.count(b"\n")
        offset = len(skipped)

        def raw(number: int) -> bytes:
            first = number - offset
            text = data[bounds[first] : bounds[stops.get(first, first + 1)]].rstrip(b"\r\n")
            return text[:MAX_RECORD_BYTES] if first in faults else self._as_json(text)

        if frame.width:
            wanted = ~frame.select(self._is_blank_or_header()).to_series().to_numpy()
            if not wanted.all():
                frame, numbers = frame.filter(wanted), numbers[wanted]
            if frame.to_series().is_in(names := list(filter(None, self._names))).any():
                moved = frame.select(pl.all_horizontal(pl.all().is_in(names))).to_series()
                faults |= dict.fromkeys(numbers[moved.to_numpy()].tolist(), NEW_HEADER)
                frame, numbers = frame.filter(~moved), numbers[~moved.to_numpy()]
        shifted = {number + offset: fault for number, fault in faults.items()}
        return Records(span + offset, numbers + offset, self._columns(frame), shifted, raw)

    def _read_whole(self, data: bytes, bounds: Array) -> tuple[Array, pl.DataFrame, Faults] | None:
        """The quick way, for a chunk of UTF-8 in which every row is one line."""
        names, used = list(map(str, range(len(self._names)))), list(map(str, self._used))
        delimiter, lines = self.header.delimiter, len(bounds) - 1
        too_long = np.diff(bounds).max(initial=0) > MAX_RECORD_BYTES
        if too_long or not used or _misleads_arrow(data, delimiter):
            return None
        odd: list[int] = []

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            odd.append(row.number - 1)
            return "skip" if len(odd) <= lines // 4 else "error"

        # A row more, which a quote left open on the last line would swallow.
        text = data + (delimiter * (len(names) - 1) + "\n").encode()
        try:
            if not data.isascii():
                # Arrow would fail to hand an odd row of invalid UTF-8 to `set_aside`.
                data.decode()
            table = arrow_csv.read_csv(
                pa.BufferReader(text),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(text) + 1, column_names=names
                ),
                arrow_csv.ParseOptions(
                    delimiter=delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(used, pa.string()), include_columns=used
                ),
            )
        except (pa.ArrowInvalid, UnicodeDecodeError):
            return None
        if len(table) + len(odd) != lines + 1 or lines in odd:
            return None
        faults: Faults = {}
        rest = b"".join(data[bounds[line] : bounds[line + 1]] for line in odd)
        if odd and len(self._read_row_by_row(rest, faults, {}, is_last=True)[0]):
            return None
        numbers = np.delete(np.arange(lines), odd)
        return numbers, pl.DataFrame(table)[:-1], {odd[at]: fault for at, fault in faults.items()}

    def _read_row_by_row(
        self, data: bytes, faults: Faults, stops: dict[int, int], is_last: bool
    ) -> tuple[Array, pl.DataFrame]:
        """The first lines of the good rows, and their cells. `stops` gets the ends of long rows."""
        firsts, rows = [], []
        used = [at in self._used for at in range(self._width)]
        for first, stop, text, cells in self._rows(data, is_last):
            if stop > first + 1:
                stops[first] = stop
            if not text.isascii() and _UNDECODED.search("".join(compress(cells, used))):
                faults[first] = NOT_UTF8
            elif len(text) > MAX_RECORD_BYTES:
                faults[first] = TOO_LARGE
            elif self._fits(cells):
                firsts.append(first)
                rows.append(tuple(compress(cells, used)))
            elif "".join(cells).strip():
                detail = (
                    f"the row has {len(cells)} cells and the header {self._width}. Quote each "
                    f"cell that holds {quoted(self.header.delimiter)} or a line break."
                )
                faults[first] = Fault("wrong number of cells", detail)
        schema = dict.fromkeys(map(str, self._used), pl.String)
        columns = list(zip(*rows, strict=True))
        return np.array(firsts, np.int64), pl.DataFrame(columns, schema, orient="col")

    def _rows(self, data: bytes, is_last: bool) -> Iterator[tuple[int, int, str, list[str]]]:
        """A quote that opens no proper cell is text, so that it cannot swallow the next rows."""
        lines = io.StringIO(data.decode(errors="surrogateescape"), newline="\n").readlines()
        first = 0
        while first < len(lines):
            text, stop = lines[first], first + 1
            cells = self._split(text)
            if '"' in text and len(text) <= MAX_RECORD_BYTES:
                reader = self._parser((lines[at] for at in range(first, len(lines))), strict=True)
                try:
                    parsed = next(reader)
                    if self._trusts_quotes(parsed, lines[first : first + reader.line_num]):
                        cells, stop = parsed, first + reader.line_num
                        text = "".join(lines[first:stop])
                except csv.Error:
                    if not is_last and first + reader.line_num == len(lines):
                        rest = "".join(lines[first:]).encode(errors="surrogateescape")
                        if len(rest) <= MAX_RECORD_BYTES:
                            self._unfinished = rest
                            return
                    if (parsed := self._loosely(text)) and self._trusts_quotes(parsed, [text]):
                        cells = parsed
            yield first, stop, text, cells
            first = stop

    def _split(self, line: str) -> list[str]:
        return line.rstrip("\r\n").split(self.header.delimiter, MAX_COLUMNS)

    def _trusts_quotes(self, cells: list[str], lines: list[str]) -> bool:
        """Many writers of TSV never quote, so `"metal watch` and a later `tv 55"` are no pair."""
        if len(lines) == 1 and self._fits(cells):
            return True
        if self.header.delimiter == "\t" and all(
            self._fits(self._split(lines[at])) for at in (0, -1)
        ):
            return False
        return len(lines) == 1 or self._fits(cells)

    def _parser(self, lines: Iterator[str], *, strict: bool) -> Any:
        return csv.reader(
            lines, delimiter=self.header.delimiter, skipinitialspace=True, strict=strict
        )

    def _loosely(self, line: str) -> list[str] | None:
        """Text may follow a closing quote, as it may on the quick way."""
        reader = self._parser(
            iter([line.rstrip("\r\n").replace("\r", " ") + "\n", "\n"]), strict=False
        )
        cells = next(reader)
        return cells if reader.line_num == 1 else None

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) >= self._width and not "".join(cells[self._width :]).strip()

    def _is_blank_or_header(self) -> pl.Expr:
        """Files joined end to end repeat their header."""
        cells = [(pl.col(str(at)), self._names[at]) for at in self._used]
        blank = pl.all_horizontal(cell == "" for cell, _ in cells)
        return blank | pl.all_horizontal(cell.str.ends_with(name) for cell, name in cells)

    def _columns(self, frame: pl.DataFrame) -> Columns:
        def value(field: str, at: int) -> pl.Expr:
            return pl.when(~pl.col(str(at)).is_in(_nulls_of(field))).then(str(at))

        fields = {
            field: pl.coalesce(value(field, at) for at in columns)
            for field, columns in self.header.found.items()
        }
        return frame.select(**fields).rechunk().to_dict()

    def _as_json(self, row: bytes) -> bytes:
        """A row means nothing without its header, so a dead letter holds both."""
        cells = next(self._rows(row + b"\n", is_last=True))[3]
        for field, columns in self.header.found.items():
            for at in columns:
                if cells[at] in _nulls_of(field):
                    cells[at] = "0" if field == "clicked" else ""
        texts = (_UNDECODED.sub("\ufffd", cell) for cell in cells)
        return msgspec.json.encode({k: v for k, v in zip(self._names, texts, strict=False) if v})


def _nulls_of(field: str) -> tuple[str, ...]:
    nulls = _NULLS[:2] if field in _FREE_TEXT else _NULLS
    return (*nulls, *(f" {null}" for null in nulls))
