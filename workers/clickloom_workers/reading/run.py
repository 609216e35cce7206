"""The files of one `ingest` or `check`: their new records, and what is wrong with them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.settings.settings import Settings
from clickloom_workers.events.batch import Kind
from clickloom_workers.events.faults import quoted
from clickloom_workers.events.layouts import layout_of
from clickloom_workers.events.query_records import QueryRecords
from clickloom_workers.reading.content import Content
from clickloom_workers.reading.file_reader import FileReader
from clickloom_workers.reading.overlaps import Overlaps
from clickloom_workers.reading.refusal import refusal_of
from clickloom_workers.reading.versions import NOTHING_COMMITTED, SET_ASIDE, FileVersions, row_namer

_KIND_BITS = 2


class Run:
    """`sources` is the progress committed so far, and `log` what it holds."""

    def __init__(
        self, settings: Settings, format: str | None, sources: Mapping[str, Any], log: Log | None
    ) -> None:
        self._settings, self.layout = settings, layout_of(settings, format)
        self.versions = FileVersions(sources.get("files", {}), self.layout)
        self._overlaps, self.queries = Overlaps(log), QueryRecords()
        self._paths_read: list[dict[str, dict[str, None]]] = []
        self._ambiguities: dict[str, str] = {}
        self._is_all_ignored, self.ignored_types = True, Counter[str]()
        self.ignored = 0
        self.skipped: list[str] = []
        self.refusal: str | None = None  # of the last file

    def reader(self, content: Content) -> FileReader:
        return FileReader(content, self._settings, self.layout)

    def read(self, file: FileReader) -> Iterator[tuple[pl.DataFrame, pl.DataFrame, float]]:
        """The uncommitted events of each chunk, its records set aside, and the share read so far.

        Both frames have their sort keys. An ignored record is a reject that is all null.
        """
        content, self.refusal = file.content, None
        spans = self.versions.claim(content, file.partition) if content.size else []
        self._is_all_ignored &= not content.size or bool(spans and not spans[0].first)
        if not spans:
            self.skipped += [content.name] if content.size else []
            return
        newest, keyed = spans[-1], partial(self.versions.uncommitted, spans)
        name_rows = row_namer(file, spans, self.versions.salt)
        for decoded, rejects, unnamed, bytes_read in file.chunks(spans[0].first, name_rows):
            events, faults, ignored, queries = decoded
            if queries is not None:
                self.queries.add(queries)
            # If a killed run committed some of the file, its overlaps were checked then.
            is_unchecked = newest.version.cut == NOTHING_COMMITTED and len(unnamed)
            if is_unchecked and self._settings.input.repeats == "refuse":
                wanted = pl.Series(unnamed[unnamed >= newest.first]).implode()
                self._overlaps.add(
                    events.filter(pl.col("record").is_in(wanted), kind=Kind.IMPRESSION)
                )
            major = events["time_us"].to_numpy() << _KIND_BITS | events["kind"].to_numpy()
            set_aside = rejects.vstack(rejects.clear(len(ignored)))
            lines, ordinals = (
                events.drop_in_place(name).to_numpy() for name in ("record", "ordinal")
            )
            yield (
                keyed(events, major, lines, ordinals),
                keyed(set_aside, SET_ASIDE, np.array([*sorted(faults), *ignored], np.int64), 0),
                bytes_read / content.size,
            )
        repeats = self._overlaps.end_file(content.name, file.partition, has_grown=newest.first > 0)
        self.refusal = refusal_of(file, is_new=not spans[0].first) or repeats
        self.versions.record(spans, file.lines, has_ignored=file.ignored > 0)
        self._paths_read.append(file.paths_read)
        self._ambiguities |= file.decoder.ambiguities
        self._is_all_ignored &= not file.kinds.total()
        self.ignored += file.ignored
        self.ignored_types += file.types

    def all_ignored_error(self) -> str | None:
        if not (self._is_all_ignored and self.ignored):
            return None
        types = ", ".join(quoted(name) for name, _ in self.ignored_types.most_common(3)) or "none"
        return (
            f"All {self.ignored:,} records are ignored. Their types: {types}. Map yours with "
            'input.types, or set input.fields.type to the column that holds them, or to "".'
        )

    def warnings(self) -> list[str]:
        unmatched = self.layout.unmatched(self._paths_read) if self._paths_read else []
        return [*unmatched, *self._ambiguities.values(), *self.queries.warnings()]
