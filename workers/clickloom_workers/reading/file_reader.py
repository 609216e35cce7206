"""One file, a chunk of events at a time, and whether it is fit to be ingested."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import PurePath

import numpy as np
import polars as pl

from clickloom_featurestore.settings import Settings
from clickloom_models.jit import Array
from clickloom_workers.events import Kind
from clickloom_workers.reading import suggestions
from clickloom_workers.reading.content import Content, ParquetContent, TextContent
from clickloom_workers.reading.decoding import (
    AMBIGUOUS_DATE,
    POSITION_ZERO,
    Decoded,
    Decoder,
    rejects_of,
)
from clickloom_workers.reading.faults import NEW_HEADER, NOT_UTF8, quoted
from clickloom_workers.reading.headers import find_header
from clickloom_workers.reading.json_lines import JsonLines
from clickloom_workers.reading.layouts import Layout
from clickloom_workers.reading.parquet import ParquetRows
from clickloom_workers.reading.records import Records
from clickloom_workers.reading.tables import Table
from clickloom_workers.reading.texts import hashes

# A file is given up when it starts with this many bad records and no good one.
_HOPELESS_RECORDS = 10_000
# With this many impressions at the second position, some must be at the first.
_TELLING_IMPRESSIONS = 20
_SAMPLE_BYTES = 1 << 18
_CLICK_WORD = re.compile(r"(?<![a-z])clicks?(?![a-z])")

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


class FileReader:
    def __init__(self, content: Content, settings: Settings, layout: Layout) -> None:
        self._content, self._settings, self._layout = content, settings, layout
        self._decoder = Decoder(settings, layout)
        self._looked_for_date_order = False
        self._top_is_assumed = settings.input.first_position == "format"
        self.parser = self._new_parser()
        self.header_lines = self.parser.header.lines if isinstance(self.parser, Table) else 0
        self.lines = self.records = self.ignored = 0
        self._has_untyped = self._was_read_before = False
        self.kinds: Counter[int] = Counter()
        self.causes: Counter[str] = Counter()
        # Impressions at positions 1 and 2.
        self._at_top = self._below_top = 0
        self.examples: dict[str, str] = {}

    def chunks(self, first: int, name_rows: NameRows) -> Iterator[Chunk]:
        """Chunks that end before line `first` are passed over."""
        self._was_read_before = first > 0
        for records, bytes_read in self._records(self.parser, first):
            offset = self.lines
            self.lines += records.span
            self.records += len(records.numbers) + len(records.faults)
            if self.lines > first:
                yield self._chunk(records, offset, name_rows, bytes_read)
            if self.causes.total() == self.records >= _HOPELESS_RECORDS:
                return

    def refusal(self) -> str | None:
        """Why the file, now that it is read, must change nothing."""
        rejected, causes = self.causes.total(), self.causes
        if causes[NEW_HEADER.cause]:
            cause = NEW_HEADER.cause
        elif 2 * rejected > self.records:
            cause = causes.most_common(1)[0][0]
        elif causes[AMBIGUOUS_DATE] > max(1, self.records // 100):
            cause = AMBIGUOUS_DATE
        elif self._seems_to_count_from_zero():
            cause = POSITION_ZERO
        elif causes[NOT_UTF8.cause] and self._has_legacy_encoding():
            cause = NOT_UTF8.cause
        else:
            return self._doubt_about_the_top() or self._doubt_about_clicks()
        return (
            f"{self.examples[cause]}\n{causes[cause]:,} of {self.records:,} records read have this "
            "fault."
        )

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
            names = suggestions.names_in(self._content.head(_SAMPLE_BYTES))
        used = {column for columns in self.fields().values() for column in columns}
        return [name for name in names if name and name not in used]

    def _doubt_about_clicks(self) -> str | None:
        """A file is ingested once, so clicks that were missed or made up would stay so."""
        name, shown, clicks = (
            self._content.name,
            self.kinds[Kind.IMPRESSION],
            self.kinds[Kind.CLICK],
        )
        if self._was_read_before or bool(shown) == bool(clicks) or "clicked" in self.fields():
            return None
        if (
            shown
            and self._layout.paths["clicked"]
            and (label := suggestions.label_in(self.unused()))
        ):
            return (
                f"{name} has no clicks, but a column {quoted(label)} that is not read. Set "
                f'input.fields.clicked = {quoted(label)}, or to "" to leave it out.'
            )
        if not self._has_untyped or self._default_kind() == Kind.CLICK:
            return None
        path = PurePath(name.lower())
        named_for_impressions = "impression" in path.name
        named_for_clicks = _CLICK_WORD.search(path.name) or "clicks" in path.parent.parts[-2:]
        if shown and named_for_clicks and not named_for_impressions:
            return (
                f"{name} is named for clicks, but has positions or queries as impressions do. "
                'Add it to input.click_files, or put "impressions" in its name.'
            )
        if clicks and not named_for_clicks:
            position = suggestions.suggest_fields(["position"], self.unused()).get("position")
            if position or named_for_impressions:
                return (
                    f"{name} has no position, so its records would be clicks. Set "
                    f"input.fields.position{f' = {quoted(position)}' if position else ''} if they "
                    "are impressions, or else add it to input.click_files."
                )
        return None

    def _seems_to_count_from_zero(self) -> bool:
        """The other rows would then be read, each one position too high."""
        zeros = self.causes[POSITION_ZERO]
        return self._top_is_assumed and zeros > 1 and 2 * zeros > self._at_top

    def _doubt_about_the_top(self) -> str | None:
        """Where a format's positions are taken to start at 0, each would be read one too deep."""
        from_zero = self._top_is_assumed and self._layout.first_position == 0
        if not from_zero or self._at_top or self._below_top < _TELLING_IMPRESSIONS:
            return None
        return (
            f"{self._content.name} has {self._below_top:,} impressions at position 1 and none at "
            "0, which is taken for the top. Set input.first_position to 1 or to 0."
        )

    def _has_legacy_encoding(self) -> bool:
        return isinstance(self._content, TextContent) and self._content.has_legacy_encoding()

    def _new_parser(self) -> Parser:
        if isinstance(self._content, ParquetContent):
            return ParquetRows(self._layout)
        if self._content.is_json:
            return JsonLines(self._layout)
        return Table(find_header(self._content.name, self._content.head(1 << 20), self._layout))

    def _records(self, parser: Parser, first: int) -> Iterator[tuple[Records, int]]:
        for data, bytes_read in self._content.chunks():
            if isinstance(parser, Table):
                yield parser.read(data, is_last=bytes_read >= self._content.size), bytes_read
            elif self.lines < first and self.lines + (lines := _lines_in(data)) <= first:
                self.lines += lines
                self.records += lines
            else:
                yield parser.read(data), bytes_read

    def _chunk(
        self,
        records: Records,
        offset: int,
        name_rows: NameRows,
        bytes_read: int,
    ) -> Chunk:
        def identify(numbers: Array) -> pl.Series:
            stamps = hashes(records.columns.get("timestamp"), len(records.numbers))
            return name_rows(numbers + offset, stamps[np.searchsorted(records.numbers, numbers)])

        def decode() -> Decoded:
            return self._decoder.decode(
                records,
                identify,
                self._default_kind(),
                labelled=self._is_labelled(),
            )

        decoded = decode()
        ambiguous = any(fault.cause == AMBIGUOUS_DATE for fault in decoded.faults.values())
        if ambiguous and not self._looked_for_date_order:
            self._settle_date_order()
            decoded = decode()
        name, unit = self._content.name, self._content.unit
        rejects = rejects_of(
            decoded.faults, lambda at: f"{name} {unit} {at + offset + 1}", records.raw
        )
        for cause, detail in rejects.select("cause", "detail").iter_rows() if len(rejects) else ():
            self.causes[cause] += 1
            self.examples.setdefault(cause, detail)
        self.ignored += len(decoded.ignored)
        self._has_untyped |= decoded.has_untyped
        self.kinds.update(dict(enumerate(np.bincount(decoded.events["kind"].to_numpy()).tolist())))
        positions = decoded.events["position"].to_numpy()
        self._at_top += int(np.count_nonzero(positions == 1))
        self._below_top += int(np.count_nonzero(positions == 2))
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
            decoded.events.hstack([lines]), set_aside, bytes_read, records.columns.get("type")
        )

    def _default_kind(self) -> Kind | None:
        if self._is_labelled():
            return Kind.IMPRESSION
        path = PurePath(self._content.name.lower())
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
            self._decoder = Decoder(self._settings, self._layout, *times.orders)


def _lines_in(chunk: Sized) -> int:
    return chunk.count(b"\n") if isinstance(chunk, bytes) else len(chunk)
