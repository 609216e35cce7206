"""Files as a source of batches: sorted by time, and each record exactly once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.tables import REJECT_SCHEMA
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_models.hashing import combine_each
from clickloom_models.jit import Array
from clickloom_models.units import datetime_of
from clickloom_workers.events.batch import Batch, Kind, batch_limit, event_schema, slices
from clickloom_workers.events.layouts import layout_of
from clickloom_workers.reading.content import Content
from clickloom_workers.reading.file_reader import Chunk, FileReader
from clickloom_workers.reading.inputs import Input, find_inputs
from clickloom_workers.reading.overlaps import Overlaps
from clickloom_workers.reading.refusal import refusal_of
from clickloom_workers.reading.sorting import Key, Sorter, Spool, key_at
from clickloom_workers.reading.unpacking import open_content
from clickloom_workers.reading.versions import (
    NOTHING_COMMITTED,
    ORDINAL_BITS,
    FileVersions,
    Span,
    row_seeds,
)

MIN_BATCH_EVENTS = 4096

# An event's key is (time and kind, line and ordinal). Rejects and ignored records come first.
_KIND_BITS = 2
_SET_ASIDE = -1
SET_ASIDE_BYTES = 16 << 20


class FileSource:
    """Entering reads every file, so that one that is unfit is refused before any state changes.

    `sources` is the progress committed so far, and `log` what it holds. `on_progress` is given a
    file's name and the share of it that has been read.
    """

    def __init__(
        self,
        paths: Sequence[Path | str | Input],
        settings: Settings,
        sources: Mapping[str, Any],
        scratch: Path,
        *,
        format: str | None = None,
        log: Log | None = None,
        on_progress: Callable[[str, float], None] | None = None,
    ) -> None:
        self._paths, self._settings, self._scratch = paths, settings, scratch
        self._layout = layout_of(settings, format)
        self._on_progress = on_progress
        self._versions = FileVersions(sources.get("files", {}), self._layout)
        self._overlaps = Overlaps(log)
        self._set_aside: list[range] = []
        self._lines = 0
        self._non_clicks = 0
        self._has_new_lines = False
        self.events = 0
        self.skipped: list[str] = []

    def __enter__(self) -> Self:
        inputs = find_inputs(self._paths)
        self._scratch.mkdir(parents=True, exist_ok=True)
        self._spool = Spool(self._scratch)
        self._sorter = Sorter(self._spool)
        try:
            for source in inputs:
                with open_content(source, self._settings.input.encoding, self._scratch) as content:
                    self._read(content)
        except BaseException:
            self._spool.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()

    def __iter__(self) -> Iterator[Batch]:
        """Rejects and ignored records come first, in batches with no events."""
        no_events = pl.DataFrame(schema=event_schema(self._settings.attributes))
        for _, extents in groupby(self._set_aside, lambda extent: extent.start // SET_ASIDE_BYTES):
            rows = pl.concat(map(self._spool.get, extents))
            rejects = rows.filter(pl.col("cause").is_not_null()).select(*REJECT_SCHEMA)
            cut = (_SET_ASIDE, int(rows["minor"].to_numpy().max()))
            yield Batch(no_events, rejects, rows.height - rejects.height, self._progress(cut))
        left = self.events
        # The batch size affects the logged similarities, so it must not depend on future clicks.
        size = min(max(self._non_clicks // 32, MIN_BATCH_EVENTS), batch_limit(self._settings))
        nulls = no_events.clear(min(size, left))
        for events in chain.from_iterable(map(slices, self._sorter.batches(size))):
            left -= events.height
            yield Batch(
                pl.DataFrame(
                    [events.get_column(c.name, default=c) for c in nulls[: events.height]]
                ),
                progress=self._progress(key_at(events, -1) if left else None),
                watermark_us=events["time_us"][-1],
            )
        if self._has_new_lines and not self.events:
            yield Batch(no_events, progress=self._progress(None))

    def _progress(self, cut: Key | None) -> dict[str, object]:
        return {"files": self._versions.stored(cut)}

    def _read(self, content: Content) -> None:
        if content.is_blank():
            return
        spans = self._versions.claim(content, self._lines)
        if not spans:
            self.skipped.append(content.name)
            return
        self._has_new_lines = True
        reader = FileReader(content, self._settings, self._layout)
        seeds = row_seeds(content, spans, reader.header_lines)
        newest = spans[-1]  # if a killed run committed some of it, its overlaps were checked then
        for chunk in reader.chunks(spans[0].first, partial(_name_rows, spans, seeds)):
            events = chunk.events
            if newest.version.cut == NOTHING_COMMITTED:
                self._sample_unnamed(chunk, newest.first)
            major = events["time_us"].to_numpy() << _KIND_BITS | events["kind"].to_numpy()
            self._non_clicks += int(np.count_nonzero(events["kind"].to_numpy() != Kind.CLICK))
            events = self._uncommitted(
                events, spans, major, events.drop_in_place("ordinal").to_numpy()
            )
            self.events += events.height
            self._sorter.add(events)
            if size := chunk.set_aside.height:
                rows = self._uncommitted(chunk.set_aside, spans, np.full(size, _SET_ASIDE), 0)
                self._set_aside += [self._spool.put(rows)] if rows.height else []
            if self._on_progress:
                self._on_progress(content.name, chunk.bytes_read / content.size)
        if refusal := refusal_of(reader):
            advice = "`clickloom check FILE` shows how a file is understood."
            raise ClickloomError(f"{refusal} Nothing was ingested. {advice}")
        self._refuse_repeats(content, has_grown=newest.first > 0)
        self._versions.record(spans, reader.lines, has_ignored=reader.ignored > 0)
        self._lines += reader.lines

    def _sample_unnamed(self, chunk: Chunk, first: int) -> None:
        if len(chunk.unnamed) and self._settings.input.repeats == "refuse":
            lines, kinds = chunk.events["line"].to_numpy(), chunk.events["kind"].to_numpy()
            shown = (kinds == Kind.IMPRESSION) & (lines >= first)
            self._overlaps.add(chunk.events.filter(shown & np.isin(lines, chunk.unnamed)))

    def _refuse_repeats(self, content: Content, *, has_grown: bool) -> None:
        if (until_us := self._overlaps.end_file(has_grown=has_grown)) is not None:
            until = datetime_of(until_us)
            raise ClickloomError(
                f"{content.name} has rows with no id, up to about {until:%F %T} UTC, "
                "that have the time, ad, position, user and query of rows in another file, at "
                "other lines. Nothing was ingested. If they are other impressions, set "
                'input.repeats = "count". If not, cut the overlap; to mend a file that was '
                "ingested, keep each row on its line."
            )

    def _uncommitted(
        self, rows: pl.DataFrame, spans: list[Span], major: Array, ordinals: Array | int
    ) -> pl.DataFrame:
        """The rows that are yet to be committed, with their keys in this run."""
        lines = rows.drop_in_place("line").to_numpy()
        minor = lines << ORDINAL_BITS | ordinals
        wanted = np.zeros(len(lines), np.bool_)
        for span in spans:
            assert span.version.cut is not None
            cut_major, cut_minor = span.version.cut
            inside = (lines >= span.first) & (span.stop is None or lines < span.stop)
            wanted |= inside & ((major > cut_major) | (major == cut_major) & (minor > cut_minor))
        minor += self._lines << ORDINAL_BITS
        rows = rows.hstack([pl.Series("major", major), pl.Series("minor", minor)])
        return rows if wanted.all() else rows.filter(wanted)


def _name_rows(spans: list[Span], seeds: Array, lines: Array, stamps: Array) -> pl.Series:
    """Ids for rows with none. The timestamp separates files that only start with the same lines."""
    owners = np.searchsorted([span.first for span in spans[1:]], lines, side="right")
    places = combine_each(seeds[owners], lines.astype(np.uint64) + np.uint64(1))
    return pl.Series(combine_each(places, stamps)).cast(pl.String)
