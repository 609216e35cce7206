"""One file, a chunk of events at a time, with counts of what it held."""

from collections import Counter
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import PurePath

import numpy as np
import polars as pl

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.jit import Array
from clickloom_workers.events.batch import Kind
from clickloom_workers.events.decoding import AMBIGUOUS_DATE, Decoder, rejects_of
from clickloom_workers.events.json_lines import JsonLines
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.records import Records
from clickloom_workers.events.texts import hashes
from clickloom_workers.reading import suggestions
from clickloom_workers.reading.content import Content, ParquetContent
from clickloom_workers.reading.headers import find_header
from clickloom_workers.reading.parquet import ParquetRows
from clickloom_workers.reading.tables import Table
from clickloom_workers.reading.top_position import TopPosition

# A file is given up when it starts with this many bad records and no good one.
_HOPELESS_RECORDS = 10_000
_SAMPLE_BYTES = 1 << 18

Parser = JsonLines | ParquetRows | Table
# Makes ids for rows that have none, from their lines and the hashes of their timestamps.
NameRows = Callable[[Array, Array], pl.Series]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Both frames have the column `line`: where the record starts in the file, from 0."""

    events: pl.DataFrame
    # Rejects, and the ignored records, for which all but `line` is null.
    set_aside: pl.DataFrame
    bytes_read: int
    # The `type` of each record as written, if any has one.
    types: pl.Series | None
    # The lines of the records that had no id, and were given one.
    unnamed: Array


class FileReader:
    def __init__(self, content: Content, settings: Settings, layout: Layout) -> None:
        self.content, self._settings, self.layout = content, settings, layout
        self._decoder = Decoder(settings, layout)
        self._looked_for_date_order = False
        self.top = TopPosition(settings, layout)
        self.parser = self._new_parser()
        self.header_lines = self.parser.header.lines if isinstance(self.parser, Table) else 0
        self.lines = self.records = self.ignored = 0
        self.has_untyped = self.was_read_before = False
        self.kinds: Counter[int] = Counter()
        self.causes: Counter[str] = Counter()
        self.examples: dict[str, str] = {}

    def chunks(self, first: int, name_rows: NameRows) -> Iterator[Chunk]:
        """Chunks that end before line `first` are passed over."""
        self.was_read_before = first > 0
        for records, bytes_read in self._records(self.parser, first):
            offset = self.lines
            self.lines += records.span
            self.records += len(records.numbers) + len(records.faults)
            for part in records.parts() if self.lines > first else ():
                yield self._chunk(part, offset, name_rows, bytes_read)
            if self.causes.total() == self.records >= _HOPELESS_RECORDS:
                return

    def fields(self) -> dict[str, list[str]]:
        """The columns that each of our fields was read from."""
        if not isinstance(self.parser, Table):
            return self.parser.fields.paths_read
        names, found = self.parser.header.names, self.parser.header.found
        return {field: [names[at].strip() for at in columns] for field, columns in found.items()}

    def unused(self) -> list[str]:
        """The other columns; in JSON, those of the first records."""
        if isinstance(self.parser, Table):
            names = [name.strip() for name in self.parser.header.names]
        else:
            names = suggestions.names_in(self.content.head(_SAMPLE_BYTES))
        used = {column for columns in self.fields().values() for column in columns}
        return [name for name in names if name and name not in used]

    def _new_parser(self) -> Parser:
        if isinstance(self.content, ParquetContent):
            return ParquetRows(self.layout)
        if self.content.is_json:
            return JsonLines(self.layout)
        return Table(find_header(self.content.name, self.content.head(1 << 20), self.layout))

    def _records(self, parser: Parser, first: int) -> Iterator[tuple[Records, int]]:
        for data, bytes_read in self.content.chunks():
            if isinstance(parser, Table):
                yield parser.read(data, is_last=bytes_read >= self.content.size), bytes_read
            elif self.lines < first and self.lines + (lines := _lines_in(data)) <= first:
                self.lines += lines
                self.records += lines
            else:
                yield parser.read(data), bytes_read

    def _chunk(self, records: Records, offset: int, name_rows: NameRows, bytes_read: int) -> Chunk:
        unnamed = np.zeros(0, np.int64)

        def identify(numbers: Array) -> pl.Series:
            nonlocal unnamed
            unnamed = numbers + offset
            stamps = hashes(records.columns.get("timestamp"), len(records.numbers))
            return name_rows(unnamed, stamps[np.searchsorted(records.numbers, numbers)])

        default_kind, labelled = self.default_kind(), self._is_labelled()
        decoded = self._decoder.decode(records, identify, default_kind, labelled=labelled)
        ambiguous = any(fault.cause == AMBIGUOUS_DATE for fault in decoded.faults.values())
        if ambiguous and not self._looked_for_date_order:
            self._settle_date_order()
            decoded = self._decoder.decode(records, identify, default_kind, labelled=labelled)
        name, unit = self.content.name, self.content.unit
        rejects = rejects_of(
            decoded.faults, lambda at: f"{name} {unit} {at + offset + 1}", records.raw
        )
        for cause, detail in rejects.select("cause", "detail").iter_rows() if len(rejects) else ():
            self.causes[cause] += 1
            self.examples.setdefault(cause, detail)
        self.ignored += len(decoded.ignored)
        self.has_untyped |= decoded.has_untyped
        self.kinds.update(dict(enumerate(np.bincount(decoded.events["kind"].to_numpy()).tolist())))
        self.top.observe(decoded.events, rejects)
        numbers = np.array(sorted(decoded.faults), np.int64)
        set_aside = pl.concat(
            [
                rejects.hstack([pl.Series("line", numbers + offset)]),
                pl.DataFrame({"line": decoded.ignored + offset}),
            ],
            how="diagonal",
        )
        lines = pl.Series("line", decoded.events.drop_in_place("record").to_numpy() + offset)
        return Chunk(
            decoded.events.hstack([lines]),
            set_aside,
            bytes_read,
            records.columns.get("type"),
            unnamed,
        )

    def default_kind(self) -> Kind | None:
        if self._is_labelled():
            return Kind.IMPRESSION
        path = PurePath(self.content.name.lower())
        patterns = (pattern.lower() for pattern in self._settings.input.click_files)
        if any(
            fnmatch(path.name, pattern) or path.match(pattern) for pattern in patterns if pattern
        ):
            return Kind.CLICK
        has_positions = isinstance(self.parser, Table) and "position" in self.parser.header.found
        return Kind.IMPRESSION if has_positions else None

    def _is_labelled(self) -> bool:
        if isinstance(self.parser, Table):
            return "clicked" in self.parser.header.found
        return isinstance(self.parser, ParquetRows) and "clicked" in self.parser.fields.found

    def _settle_date_order(self) -> None:
        """One 13/04/2026 anywhere in the file says what its 03/04/2026 means."""
        self._looked_for_date_order = True
        times = self._decoder.times
        for records, _ in self._records(self._new_parser(), 0):
            if "timestamp" in records.columns:
                times.read(records.columns["timestamp"].unique())
        if len(times.orders) == 1:
            self._decoder = Decoder(self._settings, self.layout, *times.orders)


def _lines_in(chunk: Sized) -> int:
    return chunk.count(b"\n") if isinstance(chunk, bytes) else len(chunk)
