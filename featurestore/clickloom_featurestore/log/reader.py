"""Reading the log as of one commit, from any process."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from clickloom_featurestore.log.manifest import (
    END_OF_TIME_US,
    READERS_LOCK,
    Manifest,
    Segment,
    read_manifest,
)
from clickloom_featurestore.log.tables import CLICKS, IMPRESSIONS, schemas
from clickloom_featurestore.storage.locks import shared
from clickloom_models.jit import Array

_SAMPLE_EVERY = 256


@dataclass(frozen=True)
class Log:
    folder: Path
    manifest: Manifest
    checks_content: bool = True  # a checksum costs a read of every column

    def scan(self, table: str, segments: Iterable[Segment] | None = None) -> pl.LazyFrame:
        """The table in order of arrival. Each file is checked against its checksum first."""
        chosen = self.manifest.table(table).segments if segments is None else tuple(segments)
        for segment in chosen:
            segment.check(self.folder, self.checks_content)
        attributes = tuple(self.manifest.fingerprint.get("attributes", ()))
        schema = pl.Schema({"seq": pl.Int64(), **schemas(attributes)[table]})
        if not chosen:
            return pl.LazyFrame(schema=schema)
        return pl.scan_parquet(
            [self.folder / segment.file for segment in chosen],
            glob=False,
            hive_partitioning=False,
            schema=schema,
            missing_columns="insert",  # in a file of an older format, or from before a rebuild
            extra_columns="ignore",
        )

    def between(self, table: str, start_us: int, stop_us: int) -> pl.LazyFrame:
        """Rows stamped from `start_us`, and before `stop_us`."""
        segments = self.manifest.table(table).segments
        chosen = (s for s in segments if s.max_us >= start_us and s.min_us < stop_us)
        within = pl.col("time_us").is_between(start_us, stop_us, closed="left")
        return self.scan(table, chosen).filter(within)

    def numbered(self, table: str, first: int, stop: int) -> pl.LazyFrame:
        chosen = (
            s for s in self.manifest.table(table).segments if s.stop > first and s.first < stop
        )
        return self.scan(table, chosen).filter(pl.col("seq").is_between(first, stop, closed="left"))

    def batches(self, table: str, first: int, rows: int) -> Iterator[pl.DataFrame]:
        """The table from row number `first` on, at most `rows` at a time."""
        first = max(first, self.manifest.table(table).first)
        while first < self.manifest.table(table).stop:
            stop = self.stop_after(table, first, max(rows, 1 << 16))
            yield from self.numbered(table, first, stop).collect().iter_slices(rows)
            first = stop

    def stop_after(self, table: str, first: int, rows: int) -> int:
        """Where to stop reading from row number `first`: after `rows`, or fewer with long texts."""
        for segment in self.manifest.table(table).segments:
            if segment.stop > (start := max(first, segment.first)):
                if (segment.stop - start) * segment.weight >= rows:
                    return start + max(rows // segment.weight, 1)
                rows -= (segment.stop - start) * segment.weight
        return self.manifest.table(table).stop

    def impressions(self, ids: Array, times_us: Array) -> pl.DataFrame:
        """The impressions with these ids. Their times say which files to read."""
        moments = np.sort(times_us).tolist()
        chosen = (
            segment
            for segment in self.manifest.table(IMPRESSIONS).segments
            if bisect_left(moments, segment.min_us) < bisect_right(moments, segment.max_us)
        )
        within = pl.col("time_us").is_between(moments[0], moments[-1])
        listed = pl.col("id").is_in(pl.Series(ids).implode())
        return self.scan(IMPRESSIONS, chosen).filter(within & listed).collect()

    def with_labels(self, impressions: pl.DataFrame) -> pl.DataFrame:
        """Add `click_us`: when the impression was clicked, or null."""
        times = impressions["time_us"].to_numpy()
        span = (int(times.min()), int(times.max()) + 1) if len(times) else (0, 0)
        clicks = self.between(CLICKS, *span).select("id", "click_us").collect()
        return impressions.join(clicks, on="id", how="left", maintain_order="left")

    def time_slices(self, rows: int) -> list[tuple[int, int]]:
        """Spans that cover all time, each with about this many impressions, or fewer long ones."""
        samples = [
            self.scan(IMPRESSIONS, [segment])
            .select("time_us")
            .gather_every(max(_SAMPLE_EVERY // segment.weight, 1))
            for segment in self.manifest.table(IMPRESSIONS).segments
        ]
        sample = pl.concat(samples or [self.scan(IMPRESSIONS)]).collect()["time_us"].sort()
        every = max(rows // _SAMPLE_EVERY, 1)
        cuts = sample[every::every].unique(maintain_order=True).to_list()
        return list(zip([-END_OF_TIME_US, *cuts], [*cuts, END_OF_TIME_US], strict=True))


@contextmanager
def open_log(folder: Path) -> Iterator[Log]:
    """The latest commit. No file of it is deleted until the block ends."""
    with shared(folder / READERS_LOCK):
        yield Log(folder, read_manifest(folder))
