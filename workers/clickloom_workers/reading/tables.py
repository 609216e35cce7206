"""CSV and TSV to columns, with each bad row set aside.

Arrow reads a chunk that has one sound row on each line. Python's `csv` reads any other.
"""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from clickloom_featurestore.settings.input import InputSettings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.faults import NOT_UTF8, TOO_LARGE, Fault, Faults, quoted
from clickloom_workers.events.layouts import Layout, normalize_name
from clickloom_workers.events.limits import MAX_COLUMNS, MAX_RECORD_BYTES
from clickloom_workers.events.mapping import null_words
from clickloom_workers.events.records import Parsed
from clickloom_workers.reading.content import Block, Content

NEW_HEADER = Fault(
    "columns change order",
    "the header comes again, with its columns in another order. Ingest each part as its own file.",
)
BACKSLASH = Fault(
    "backslash before a quote",
    'a quoted cell holds \\". Set input.quote_escape: "backslash", as Spark writes, or "double".',
)
_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 50
_RAW_LINES = 1000
_UNDECODED = re.compile("[\udc80-\udcff]")

csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_RECORD_BYTES))


def find_header(
    content: Content, layout: Layout, given: Sequence[str]
) -> tuple[list[str], str, int]:
    """The names, the delimiter, and the lines up to the header's end, with any title above it.

    Of the first lines and the usual delimiters, it is the pair that names most of our fields.
    """
    lines = content.head(1 << 20).decode("utf-8-sig", "replace").split("\n")[:_HEADER_WITHIN_LINES]
    if max(map(lines[0].count, _DELIMITERS)) >= MAX_COLUMNS:
        raise ClickloomError(
            f"{content.name} line 1 has more than the limit of {MAX_COLUMNS:,} columns. "
            "Drop the columns that are not needed."
        )
    rows = [
        (names, delimiter, at + 1)
        for at, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if 0 < line.count(delimiter) < MAX_COLUMNS
        for names in csv.reader(
            [line.replace("\r", " ")], delimiter=delimiter, skipinitialspace=True
        )
    ]
    if not rows:
        raise ClickloomError(
            f"{content.name} is not JSON, Parquet or a table with a header: it starts with "
            f"{quoted(lines[0])}. If it is UTF-16 text, set input.encoding."
        )
    ours = {normalize_name(path) for paths in layout.paths.values() for path in paths}
    named = [len(ours.intersection(map(normalize_name, names))) for names, _, _ in rows]
    if max(named) > (len(given) > 0):
        return rows[named.index(max(named))]
    widest = max(rows, key=lambda row: (len(row[0]) == len(given), len(row[0])))
    return (list(given), widest[1], 0) if given else widest


class Table:
    def __init__(self, content: Content, layout: Layout, settings: InputSettings) -> None:
        names, self._delimiter, self.header_lines = find_header(content, layout, settings.columns)
        self.names = [name.strip() for name in names]
        # A delimiter at the end of each line makes no column.
        self._width = max(at for at, name in enumerate(["x", *self.names]) if name)
        # Equal names are told apart by spaces, which a path ignores.
        self._keys = [
            name + " " * self.names[:at].count(name) for at, name in enumerate(self.names)
        ]
        self._used = [at == 0 or layout.reads(name) for at, name in enumerate(self.names)]
        self._schema = dict.fromkeys(compress(self._keys, self._used), pl.String)
        self._layout, self._escape, self._unfinished = layout, settings.quote_escape, b""

    def read(self, data: bytes, first: int, *, is_last: bool) -> Block:
        """`data` is whole lines. A row that goes on past them is held for the next call."""
        data = data if first else data.removeprefix(b"\xef\xbb\xbf")
        if self._escape == "backslash":
            data = (
                data.replace(b"\\\\", b"\xff\xfe")
                .replace(b'\\"', b'""')
                .replace(b"\xff\xfe", b"\\")
            )
        *skipped, data = (self._unfinished + data).split(b"\n", max(self.header_lines - first, 0))
        self._unpaired = 0  # no quote before this line opens a cell of several lines
        lines, first, faults = data.split(b"\n")[:-1], first + len(skipped), Faults()
        numbers, count = np.arange(len(lines)) + first, len(lines)
        if (frame := self._read_sound(data, lines)) is None:
            rows, count = {}, 0
            while count < len(lines) and (row := self._row(lines, count, is_last)):
                if isinstance(cells := row[0], Fault):
                    faults[first + count] = cells
                elif cells:
                    rows[first + count] = tuple(compress(cells, self._used))
                count += row[1]
            numbers = np.fromiter(rows, np.int64)
            frame = pl.DataFrame(list(rows.values()), self._schema, orient="row")
        self._unfinished = b"\n".join([*lines[count:], b""])

        # Files joined end to end repeat their header, and spreadsheets leave blank rows.
        names, kept = {"", *self.names}, np.ones(len(frame), bool)
        odd = frame.to_series().str.strip_chars(' \ufeff"').is_in(names).arg_true()
        for at, texts in zip(odd, frame[odd].rows(), strict=True):
            found = [cell.strip(' \ufeff"') for cell in texts]
            kept[at] = not names.issuperset(found)
            if not kept[at] and any(found) and found != list(compress(self.names, self._used)):
                faults[int(numbers[at])] = NEW_HEADER
        parsed = Parsed(numbers[kept].tolist(), frame.filter(kept).to_dict(), faults)
        return Block(first + count, [parsed], lambda number: self._raw(lines, number - first))

    def _read_sound(self, data: bytes, lines: list[bytes]) -> pl.DataFrame | None:
        doubtful = b'"' in data and (b'\\"' in data or self._delimiter.encode() + b' "' in data)
        if not doubtful and max(map(len, lines), default=0) <= MAX_RECORD_BYTES:
            with suppress(pa.ArrowInvalid):
                # A quote left open would swallow this last row.
                data += self._delimiter.encode() * (len(self._keys) - 1) + b"\n"
                table = arrow_csv.read_csv(
                    pa.BufferReader(data),
                    arrow_csv.ReadOptions(
                        use_threads=False, block_size=len(data) + 1, column_names=self._keys
                    ),
                    arrow_csv.ParseOptions(delimiter=self._delimiter, ignore_empty_lines=False),
                    arrow_csv.ConvertOptions(
                        column_types=dict.fromkeys(self._schema, "string"),
                        include_columns=[*self._schema],
                    ),
                )
                if len(table) == len(lines) + 1 and self._width == len(self._keys):
                    return pl.DataFrame(table[:-1])
        return None

    def _row(
        self, lines: list[bytes], at: int, is_last: bool
    ) -> tuple[list[str] | Fault, int] | None:
        """The cells of a row and its number of lines, or None if it goes on in the next chunk.

        A quote that opens no proper cell is text, so that it cannot swallow the next rows.
        """
        if len(lines[at]) > MAX_RECORD_BYTES:
            return TOO_LARGE, 1
        cells, count = self._split(lines[at]), 1
        for strict in (True, False) if b'"' in lines[at] else ():
            stop = len(lines) if at >= self._unpaired else at + 1
            source = map(lines.__getitem__, range(at, stop)) if strict else [lines[at], b""]
            texts = (line.decode(errors="surrogateescape") + "\n" for line in source)
            reader = csv.reader(
                texts, delimiter=self._delimiter, skipinitialspace=True, strict=strict
            )
            try:
                found, taken = next(reader), reader.line_num
            except csv.Error as error:
                if (
                    "end of data" in str(error)
                    and at + reader.line_num == len(lines) > self._unpaired
                ):
                    if not is_last and sum(map(len, lines[at:])) <= MAX_RECORD_BYTES:
                        return None
                    self._unpaired = len(lines)
                if b'\\"' in lines[at] and self._escape == "unknown":
                    return BACKSLASH, 1
                continue
            # Many writers of TSV never quote, so `"metal watch` and a later `tv 55"` are no pair.
            last = self._split(lines[min(at + taken, len(lines)) - 1])
            unquoted = self._delimiter == "\t" and self._fits(cells) and self._fits(last)
            if (
                self._fits(found) and strict and not unquoted
                if taken > 1
                else self._fits(found) or not unquoted
            ):
                cells, count = found, taken
            break
        if not "".join(cells).strip():
            return [], count
        if not self._fits(cells):
            detail = (
                f"the row has {len(cells)} cells and the header {self._width}. Quote each cell "
                f"that holds {quoted(self._delimiter)} or a line break."
            )
            return Fault("wrong number of cells", detail), count
        is_damaged = _UNDECODED.search("".join(compress(cells, self._used)))
        return NOT_UTF8 if is_damaged else cells, count

    def _split(self, line: bytes) -> list[str]:
        return (
            line.rstrip(b"\r").decode(errors="surrogateescape").split(self._delimiter, MAX_COLUMNS)
        )

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) >= self._width and not "".join(cells[self._width :]).strip()

    def _raw(self, lines: list[bytes], at: int) -> bytes:
        """A row means nothing without its header, so a dead letter holds both, as JSON."""
        self._unpaired = 0
        cells, count = self._row(lines[at : at + _RAW_LINES], 0, is_last=True) or ([], 1)
        if isinstance(cells, Fault):
            return b"\n".join(lines[at : at + count]).rstrip(b"\r")
        row = {}
        for name, cell in zip(self._keys, cells, strict=False):
            field = self._layout.field_of(name)
            if field and cell in ("", *null_words(field)):
                cell = "0" if field == "clicked" else ""
            row[name] = _UNDECODED.sub("\ufffd", cell)
        return msgspec.json.encode({name: cell for name, cell in row.items() if cell})
