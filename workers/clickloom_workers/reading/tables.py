"""CSV and TSV to columns, with each bad row set aside.

Polars reads the rows that keep to RFC 4180. Each of the others is judged alone.
"""

import csv
import re
from collections.abc import Iterator
from itertools import compress, pairwise
from typing import Any

import msgspec
import numpy as np
import polars as pl

from clickloom_models.jit import Array, kernel
from clickloom_workers.events.faults import NEW_HEADER, NOT_UTF8, TOO_LARGE, Fault, Faults, quoted
from clickloom_workers.events.limits import MAX_COLUMNS, MAX_RECORD_BYTES
from clickloom_workers.events.lines import invalid_utf8, line_bounds
from clickloom_workers.events.records import Columns, Records
from clickloom_workers.reading.headers import Header

# How databases and data frames write a missing value. In free text, only the first two are.
_NULLS = ("", "\\N", "NULL", "null", "NaN", "nan", "None", "N/A", "#N/A", "NA", "<NA>")
_FREE_TEXT = ("query", "title", "description", "bid_term", "geo")
_UNDECODED = re.compile("[\udc80-\udcff]")
_NEWLINE, _RETURN, _QUOTE, _TAB = b'\n\r"\t'
# In place of the line at which a regular row stops.
_IRREGULAR, _WITHIN_ROW = 0, -1

csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_RECORD_BYTES))


@kernel
def _find_regular_rows(
    data: Array, bounds: Array, unfit: Array, delimiter: int, width: int, stops: Array
) -> None:
    """Such a row has `width` cells, each with no quote or wholly quoted, and no `unfit` line."""
    first = 0
    while first < len(stops):
        text, cells, specials = data[bounds[first] : bounds[first + 1]], 1, 0
        for at in range(len(text)):
            cells += text[at] == delimiter
            specials += (text[at] == _QUOTE) | (text[at] == _RETURN)
        last, regular = first, not unfit[first]
        if specials > (len(text) > 1 and text[-2] == _RETURN):
            at, cells, in_quotes, may_open = bounds[first], 1, False, True
            while regular and (in_quotes or data[at] != _NEWLINE):
                byte, at = data[at], at + 1
                if byte == _QUOTE:
                    after = data[at]
                    may_close = after in (_QUOTE, _NEWLINE, _RETURN) or after == delimiter
                    regular = may_close if in_quotes else may_open
                    in_quotes, may_open = not in_quotes, True
                elif not in_quotes:
                    may_open = byte == delimiter
                    cells += may_open
                    regular = cells <= width and (byte != _RETURN or data[at] == _NEWLINE)
                elif byte == _NEWLINE:
                    last += 1
                    # In TSV, two lines may be two rows that have a quote each.
                    regular = last < len(stops) and not unfit[last] and delimiter != _TAB
        if regular and cells == width and bounds[last + 1] - bounds[first] <= MAX_RECORD_BYTES:
            stops[first] = last + 1
            for line in range(first + 1, last + 1):
                stops[line] = _WITHIN_ROW
            first = last
        first += 1


class Table:
    """A record's number is that of its first line."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self._names = [name.strip() for name in header.names]
        # A delimiter at the end of each line makes no column.
        self._width = max(at for at, name in enumerate(["x", *self._names]) if name)
        self._used = sorted({at for columns in header.found.values() for at in columns})
        self._is_used = [at in self._used for at in range(self._width)]
        self._schema = dict.fromkeys(map(str, self._used), pl.String)
        self._lines_to_skip = header.lines
        self._unfinished = b""

    def read(self, data: bytes, *, is_last: bool) -> Records:
        """`data` is whole lines. A row that goes on past them is held for the next call."""
        data, self._unfinished = self._unfinished + data, b""
        *skipped, data = data.split(b"\n", self._lines_to_skip) if self._lines_to_skip else [data]
        self._lines_to_skip -= len(skipped)
        bounds, faults = line_bounds(data), Faults()
        stops = self._regular_rows(data, bounds)
        others = self._read_irregular(data, bounds, stops, faults, is_last)
        numbers = np.setdiff1d(np.flatnonzero(stops > 0), [*others, *faults], assume_unique=True)
        frame = self._read_regular(data, bounds[numbers], bounds[stops[numbers]])
        if others:
            columns = list(zip(*others.values(), strict=True))
            frame = frame.vstack(pl.DataFrame(columns, self._schema, orient="col"))
            order = np.argsort(numbers := np.append(numbers, list(others)), kind="stable")
            frame, numbers = frame[order] if frame.width else frame, numbers[order]
        span, offset = len(stops) - self._unfinished.count(b"\n"), len(skipped)

        def raw(number: int) -> bytes:
            first = number - offset
            text = data[bounds[first] : bounds[stops[first]]].rstrip(b"\r\n")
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

    def _regular_rows(self, data: bytes, bounds: Array) -> Array:
        """For each line, the one at which its row stops."""
        unfit, stops = np.zeros(len(bounds) - 1, np.bool_), np.full(len(bounds) - 1, _IRREGULAR)
        unfit[invalid_utf8(data, bounds)] = True
        codes, delimiter = np.frombuffer(data, np.uint8), ord(self.header.delimiter)
        if self._used:
            _find_regular_rows(codes, bounds, unfit, delimiter, len(self._names), stops)
        return stops

    def _read_regular(self, data: bytes, starts: Array, ends: Array) -> pl.DataFrame:
        if not len(starts):
            return pl.DataFrame(schema=self._schema)
        gaps = np.flatnonzero(starts[1:] != ends[:-1])
        runs = zip(starts[[0, *gaps + 1]].tolist(), ends[[*gaps, -1]].tolist(), strict=True)
        names, delimiter = list(map(str, range(len(self._names)))), self.header.delimiter
        # With a header first, no row is taken for a byte-order mark or a compressed file.
        header, view = f"{delimiter.join(names)}\n".encode(), memoryview(data)
        text = b"".join([header, *(view[start:stop] for start, stop in runs)])
        table = pl.scan_csv(text, separator=delimiter, schema=dict.fromkeys(names, pl.String))
        return table.select(pl.col(*self._schema).fill_null("")).collect()

    def _read_irregular(
        self, data: bytes, bounds: Array, stops: Array, faults: Faults, is_last: bool
    ) -> dict[int, tuple[str, ...]]:
        """The cells of the good ones, by first line. `stops` is corrected as they are read."""
        rows, first = dict[int, tuple[str, ...]](), 0
        for irregular in np.flatnonzero(stops == _IRREGULAR).tolist():
            if irregular < first:
                continue
            first = irregular
            # It may take in lines of what seemed a regular row, and leave the rest of them.
            while first < len(stops) and stops[first] <= _IRREGULAR:
                row = self._row(_lines(data, bounds[first:]), is_last)
                if row is None:
                    self._unfinished, stops[first:] = data[bounds[first] :], _IRREGULAR
                    return rows
                lines, cells = row
                stop, text = first + len(lines), "".join(lines)
                stops[first:stop] = _WITHIN_ROW
                if fault := self._fault_of(text, cells):
                    faults[first], stops[first] = fault, stop
                elif self._fits(cells):
                    rows[first], stops[first] = tuple(compress(cells, self._is_used)), stop
                first = stop
        return rows

    def _fault_of(self, text: str, cells: list[str]) -> Fault | None:
        if not text.isascii() and _UNDECODED.search("".join(compress(cells, self._is_used))):
            return NOT_UTF8
        if len(text) > MAX_RECORD_BYTES:
            return TOO_LARGE
        if self._fits(cells) or not "".join(cells).strip():
            return None
        return Fault(
            "wrong number of cells",
            f"the row has {len(cells)} cells and the header {self._width}. Quote each cell that "
            f"holds {quoted(self.header.delimiter)} or a line break.",
        )

    def _row(self, following: Iterator[str], is_last: bool) -> tuple[list[str], list[str]] | None:
        """The lines and cells of the first row, or None if it goes on in the next chunk.

        A quote that opens no proper cell is text, so that it cannot swallow the next rows.
        """
        text = next(following)
        if '"' not in text or len(text) > MAX_RECORD_BYTES:
            return [text], self._split(text)
        lines, ran_out = [text], False

        def remembered() -> Iterator[str]:
            nonlocal ran_out
            yield text
            for line in following:
                lines.append(line)
                yield line
            ran_out = True

        try:
            cells = next(self._parser(remembered(), strict=True))
            if self._trusts_quotes(cells, lines):
                return lines, cells
        except csv.Error:
            if ran_out and not is_last and sum(map(len, lines)) <= MAX_RECORD_BYTES:
                return None
            if (loose := self._loosely(text)) and self._trusts_quotes(loose, [text]):
                return [text], loose
        return [text], self._split(text)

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
        """Text may follow a closing quote."""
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
        parsed = self._row(_lines(row + b"\n", line_bounds(row + b"\n")), is_last=True)
        assert parsed is not None
        cells = parsed[1]
        for field, columns in self.header.found.items():
            for at in columns:
                if cells[at] in _nulls_of(field):
                    cells[at] = "0" if field == "clicked" else ""
        texts = (_UNDECODED.sub("\ufffd", cell) for cell in cells)
        return msgspec.json.encode({k: v for k, v in zip(self._names, texts, strict=False) if v})


def _lines(data: bytes, bounds: Array) -> Iterator[str]:
    return (data[start:stop].decode(errors="surrogateescape") for start, stop in pairwise(bounds))


def _nulls_of(field: str) -> tuple[str, ...]:
    nulls = _NULLS[:2] if field in _FREE_TEXT else _NULLS
    return (*nulls, *(f" {null}" for null in nulls))
