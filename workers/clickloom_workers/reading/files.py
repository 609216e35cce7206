"""Files as a source of batches: sorted by time, and each record exactly once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import polars as pl

from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.tables import REJECT_SCHEMA
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.aggregates import copies_of, expanded
from clickloom_workers.events.batch import Batch, Kind, batch_limit, event_schema, slices
from clickloom_workers.reading.inputs import Input, find_inputs
from clickloom_workers.reading.run import Run
from clickloom_workers.reading.sorting import Key, Sorter, Spool, key_at
from clickloom_workers.reading.unpacking import open_content
from clickloom_workers.reading.versions import SET_ASIDE

MIN_BATCH_EVENTS = 4096
SET_ASIDE_BYTES = 16 << 20


class FileSource:
    """Entering reads every file, so that one that is unfit is refused before any state changes.

    `on_progress` is given the share of each file that has been read.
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
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        self.run, self._inputs = Run(settings, format, sources, log), find_inputs(paths)
        self._settings, self._scratch, self._on_progress = settings, scratch, on_progress
        self._set_aside: list[range] = []
        self.events = self._non_clicks = 0

    def __enter__(self) -> Self:
        self._scratch.mkdir(parents=True, exist_ok=True)
        self._spool = Spool(self._scratch)
        self._sorter = Sorter(self._spool)
        try:
            for source in self._inputs:
                self._read(source)
            _refuse(self.run.all_ignored_error())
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
            cut = (SET_ASIDE, int(rows["minor"].to_numpy().max()))
            yield Batch(no_events, rejects, rows.height - rejects.height, self._progress(cut))
        # The batch size affects the logged similarities, so it must not depend on future clicks.
        size = min(max(self._non_clicks // 32, MIN_BATCH_EVENTS), batch_limit(self._settings))
        left, nulls = self.events, no_events.clear(min(size, self.events))
        parts = (part for rows in self._sorter.batches(size) for part in expanded(rows, size))
        for keyed in (each for part in parts for each in slices(part)):
            left -= keyed.height
            events = pl.DataFrame(
                [keyed.get_column(c.name, default=c) for c in nulls[: len(keyed)]]
            )
            yield Batch(
                self.run.queries.fill(events) if self.run.layout.needs_type else events,
                progress=self._progress(key_at(keyed, -1) if left else None),
                watermark_us=events["time_us"][-1],
            )
        if self.run.versions.has_new_lines and not self.events:
            yield Batch(no_events, progress=self._progress(None))

    def _progress(self, cut: Key | None) -> dict[str, object]:
        return {"files": self.run.versions.stored(cut)}

    def _read(self, source: Input) -> None:
        with open_content(source, self._settings.input.encoding, self._scratch) as content:
            file = self.run.reader(content)
            for events, set_aside, share in self.run.read(file):
                self.events += int(copies_of(events).sum())
                self._sorter.add(events)
                self._set_aside += [self._spool.put(set_aside)] if len(set_aside) else []
                self._on_progress(share)
        self._non_clicks += file.kinds.total() - file.kinds[Kind.CLICK]
        _refuse(self.run.refusal)


def _refuse(refusal: str | None) -> None:
    if refusal:
        advice = "`clickloom check FILE` shows how a file is understood."
        raise ClickloomError(f"{refusal} Nothing was ingested. {advice}")
