"""Appending to the log, and merging its small files."""

import secrets
import shutil
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec.structs import replace

from clickloom_featurestore.concurrency.background import give_way
from clickloom_featurestore.log.manifest import (
    READERS_LOCK,
    EventCounts,
    Segment,
    Table,
    read_manifest,
    write_manifest,
)
from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.storage.atomic_files import sync
from clickloom_featurestore.storage.checksums import checksum_of
from clickloom_featurestore.storage.locks import try_exclusive
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES

_MERGE_COUNT = 16
_MERGE_ROWS = 1 << 19
_SMALL_ROWS = 1 << 14
_RECENT_FILES = 8 * _MERGE_COUNT
_MANY_FILES = 1024
_ROW_GROUP_ROWS = 1 << 15
_DISTINCT = {"seq", "time_us", "click_us", "id", "impression_id", *SIMILARITY_FEATURES}


class _Merge(NamedTuple):
    table: str
    parts: tuple[Segment, ...]
    merged: Future[Segment]


def _weighed_rows(segment: Segment) -> int:
    return (segment.stop - segment.first) * segment.weight


def _mergeable(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
    """A recent run of small files, merged equally often so that a row is rarely copied."""
    recent = segments[-_RECENT_FILES:]
    for start in range(len(recent) - _MERGE_COUNT + 1):
        run = recent[start : start + _MERGE_COUNT]
        if (
            sum(map(_weighed_rows, run)) <= _MERGE_COUNT * _SMALL_ROWS
            and len({s.merges for s in run}) == 1
        ):
            return run
    # Files that it passed over, as those of full batches, are copied only once they are many.
    older = segments[:-_RECENT_FILES] if len(segments) > _MANY_FILES else ()
    totals = [0, *accumulate(map(_weighed_rows, older))]
    for start in range(len(older) - 3):
        stop = bisect_right(totals, totals[start] + _MERGE_ROWS) - 1
        if stop - start >= 4 and (stop < len(older) or stop - start >= _MERGE_COUNT):
            return older[start:stop]
    return ()


def with_checksum(folder: Path, segment: Segment) -> Segment:
    size = (folder / segment.file).stat().st_size
    return replace(segment, size=size, checksum=checksum_of(folder / segment.file, size))


class LogWriter:
    """The caller holds the project's writer lock."""

    def __init__(self, folder: Path, fingerprint: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / READERS_LOCK).touch()
        self.folder = folder
        self.manifest = replace(read_manifest(folder), fingerprint=fingerprint)
        write_manifest(folder, self.manifest)
        self._merger = ThreadPoolExecutor(1, "merge", give_way)
        self._syncer, self._syncs = ThreadPoolExecutor(1, "sync"), list[Future[None]]()
        self._merge: _Merge | None = None
        listed = {s.file for table in self.manifest.tables.values() for s in table.segments}
        listed |= {self.manifest.checkpoint.folder} if self.manifest.checkpoint else set()
        found = (*folder.glob("*.parquet"), *folder.glob("base-*"))
        self._unlisted = {path.name for path in found} - listed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._merger.shutdown()
        if failure is None:
            self.flush()
        self._syncer.shutdown()

    @property
    def log(self) -> Log:
        """For the writer's own thread, which no deletion can overtake."""
        return Log(self.folder, self.manifest)

    def commit(
        self,
        rows: dict[str, pl.DataFrame],
        event_counts: EventCounts,
        newest_us: int,
        sources: dict[str, Any],
    ) -> dict[str, pl.DataFrame]:
        """Append to several tables, all or nothing. Returns the rows with their `seq`."""
        tables, numbered = dict(self.manifest.tables), {}
        for name, frame in rows.items():
            table = self.manifest.table(name)
            stop = table.stop + len(frame)
            seq = pl.Series("seq", np.arange(table.stop, stop))
            numbered[name] = frame = pl.DataFrame([seq, *frame.get_columns()])
            if len(frame):
                tables[name] = Table(stop, (*table.segments, self._write(name, frame)))
        self._publish(
            self._with_merge(tables),
            event_counts=self.manifest.event_counts.plus(event_counts),
            newest_us=newest_us,
            sources=self.manifest.sources | sources,
        )
        self._start_merge()
        return numbered

    def drop_before(self, name: str, seq: int) -> None:
        """Forget the files that lie wholly before this row. It takes effect at the next commit."""
        table = self.manifest.table(name)
        kept = tuple(segment for segment in table.segments if segment.stop > seq)
        if len(kept) < len(table.segments) and not (self._merge and self._merge.table == name):
            self._unlisted |= {s.file for s in table.segments if s.stop <= seq}
            tables = self.manifest.tables | {name: Table(table.stop, kept)}
            self.manifest = replace(self.manifest, tables=tables)

    def amend(self, **changes: Any) -> None:
        """Set fields of the manifest. It takes effect at the next commit."""
        earlier, self.manifest = self.manifest.checkpoint, replace(self.manifest, **changes)
        if earlier and not (
            self.manifest.checkpoint and self.manifest.checkpoint.folder == earlier.folder
        ):
            self._unlisted.add(earlier.folder)

    def rewrite(
        self,
        name: str,
        chosen: Callable[[Segment], bool],
        change: Callable[[pl.LazyFrame], pl.DataFrame],
    ) -> None:
        """Change or drop rows, file by file. Each keeps its `seq`. It waits for the next commit."""
        if self._merge is not None:
            self._merge.merged.result()
            self.amend(tables=self._with_merge(self.manifest.tables))
        table, segments = self.manifest.table(name), []
        for segment in table.segments:
            if not chosen(segment):
                segments.append(segment)
                continue
            if len(rows := change(self.log.scan(name, [segment]))):
                segments.append(self._write(name, rows.rechunk(), segment.merges))
            self._unlisted.add(segment.file)
        if table.segments:
            self.amend(tables=self.manifest.tables | {name: Table(table.stop, tuple(segments))})

    def flush(self) -> None:
        """A commit of no new rows."""
        self._publish(self._with_merge(dict(self.manifest.tables)))

    def _write(self, table: str, frame: pl.DataFrame, merges: int = 0) -> Segment:
        rows = frame.to_arrow(compat_level=pl.CompatLevel.newest())
        segment = self._write_arrow(table, rows, merges, int(frame.estimated_size()))
        self._syncs.append(self._syncer.submit(sync, self.folder / segment.file))
        return segment

    def _write_merged(self, table: str, parts: tuple[Segment, ...]) -> Segment:
        """Polars would read them on its shared threads, and keep the next batch waiting."""
        for part in parts:
            part.check(self.folder)
        files = (pq.ParquetFile(self.folder / part.file, pre_buffer=False) for part in parts)
        rows = [file.read(use_threads=False) for file in files]
        # Files of different writers name the type of text differently, and older ones lack columns.
        types = {field.name: field for each in rows for field in each.schema}
        cast = (each.cast(pa.schema(map(types.get, each.column_names))) for each in rows)
        alike = pa.concat_tables(cast, promote_options="default")
        segment = self._write_arrow(table, alike, parts[0].merges + 1, alike.nbytes)
        sync(self.folder / segment.file)
        return segment

    def _write_arrow(self, table: str, rows: pa.Table, merges: int, size: int) -> Segment:
        """`size` counts text that rows share for each of them."""
        first, stop = rows["seq"][0].as_py(), rows["seq"][-1].as_py() + 1
        # The random part keeps a name from meaning two things, such as a file left by a crash.
        name = f"{table}-{first:012}-{stop:012}-{secrets.token_hex(3)}.parquet"
        timed = "time_us" in rows.column_names
        # A small file will soon be merged, so it is not worth packing.
        weight = size // len(rows) // 1024 + 1
        packed = timed and (merges > 0 or len(rows) * weight > _SMALL_ROWS)
        pq.write_table(
            rows,
            self.folder / name,
            _ROW_GROUP_ROWS,
            compression="zstd" if packed else "lz4" if timed else "none",
            use_dictionary=[
                column for column in rows.column_names if packed and column not in _DISTINCT
            ],
            write_statistics=["seq", "time_us"],
            store_schema=False,
        )
        min_us, max_us = pc.min_max(rows["time_us"]).as_py().values() if timed else (0, 0)
        return with_checksum(
            self.folder, Segment(name, first, stop, min_us, max_us, merges, weight=weight)
        )

    def _publish(self, tables: dict[str, Table], **changes: Any) -> None:
        manifest = replace(self.manifest, tables=tables, **changes)
        while self._syncs:  # each began while the next file was written
            self._syncs.pop().result()
        sync(self.folder)
        write_manifest(self.folder, manifest)
        self.manifest = manifest
        if self._unlisted:
            with try_exclusive(self.folder / READERS_LOCK) as no_readers:
                while no_readers and self._unlisted:
                    path = self.folder / self._unlisted.pop()
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def _start_merge(self) -> None:
        for name, table in self.manifest.tables.items():
            if self._merge is None and (parts := _mergeable(table.segments)):
                merged = self._merger.submit(self._write_merged, name, parts)
                self._merge = _Merge(name, parts, merged)

    def _with_merge(self, tables: dict[str, Table]) -> dict[str, Table]:
        if self._merge is None or not self._merge.merged.done():
            return tables
        (name, parts, merged), self._merge = self._merge, None
        segments = tables[name].segments
        start = segments.index(parts[0])
        segments = (*segments[:start], merged.result(), *segments[start + len(parts) :])
        self._unlisted |= {part.file for part in parts}
        return tables | {name: Table(tables[name].stop, segments)}
