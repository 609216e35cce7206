"""The manifest: which files make up the log, and how far each source has been read."""

import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from clickloom_featurestore.storage.atomic_files import STORED_NAMES, read_record, write_record
from clickloom_featurestore.storage.checksums import check_file, file_version
from clickloom_featurestore.storage.damage import (
    REBUILD,
    RESTORE,
    RESTORE_OR_DROP,
    DamageError,
    noted,
)

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
READERS_LOCK = "readers.lock"  # while anyone shares it, no file of the log is deleted
END_OF_TIME_US = 1 << 62
_DECODED_ROWS = 1 << 12

IMPRESSIONS = "impressions"
CLICKS = "clicks"  # those that joined; `time_us` and `id` are their impression's
CATALOGUE = "catalogue"  # each new value of an ad's field
DEAD_LETTERS = "dead_letters"
UNJOINED = (
    "unjoined"  # the join state's entries for orphan and late clicks, which no other table has
)
FORGOTTEN = "forgotten"  # a fingerprint of each user id that `forget` was given
JOIN_REDO = "ledger_redo"
CATALOGUE_REDO = "catalogue_redo"


class EventCounts(msgspec.Struct):
    """Every event read is in exactly one of these."""

    impressions: int = 0
    clicks: int = 0
    duplicates: int = 0
    orphan_clicks: int = 0
    late_clicks: int = 0
    ads: int = 0
    rejected: int = 0
    ignored: int = 0

    def plus(self, other: EventCounts, sign: int = 1) -> EventCounts:
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return EventCounts(*(mine + sign * theirs for mine, theirs in pairs))


class Segment(msgspec.Struct, frozen=True, array_like=True):
    """A Parquet file of the rows numbered from `first` up to `stop`, never changed once listed."""

    file: str
    first: int
    stop: int
    min_us: int
    max_us: int
    merges: int = 0
    size: int | None = None  # in bytes; format 1 has neither this nor the checksum
    checksum: int = 0
    weight: int = 1  # the KiB that a row takes in memory, rounded up: limits on rows count this

    def check(self, folder: Path, content: bool = True) -> None:
        path, is_redo = folder / self.file, self.file.startswith((JOIN_REDO, CATALOGUE_REDO))
        remedy = REBUILD if is_redo else RESTORE_OR_DROP
        size = check_file(path, self.size, self.checksum, remedy, content)
        if self.size is None:
            with path.open("rb") as file:
                if os.pread(file.fileno(), 4, max(size - 4, 0)) != b"PAR1":
                    raise noted(path, "it does not end as a Parquet file does", remedy)
                if content and not _decodes(path, file_version(os.fstat(file.fileno()))):
                    raise noted(path, "its rows cannot be decoded", remedy)


@lru_cache(maxsize=1 << 14)
def _decodes(path: Path, version: tuple[int, ...]) -> bool:
    """Whether every column can be read: all that can be checked of a file with no checksum."""
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, pre_buffer=False) as file:
            rows = 0
            for batch in file.iter_batches(_DECODED_ROWS, use_threads=False):
                batch.validate(full=True)
                rows += len(batch)
            return bool(rows == file.metadata.num_rows)
    except OSError, ValueError, NotImplementedError:
        return False


class Table(msgspec.Struct, frozen=True):
    stop: int = 0  # the number that the next row gets
    segments: tuple[Segment, ...] = ()

    @property
    def first(self) -> int:
        return self.segments[0].first if self.segments else self.stop


class Horizon(msgspec.Struct, frozen=True, kw_only=True):
    """Nothing can be added to the log before this moment, which never moves back."""

    time_us: int = -END_OF_TIME_US
    step_us: int = 0  # 0 while retention is off
    traffic: dict[int, int] = {}  # impression events, by the number of their step in time
    unreviewed: int = 0


class RetentionCheckpoint(msgspec.Struct, frozen=True):
    """A folder of the counters as of a moment. Rows before that are dropped from the log."""

    folder: str
    time_us: int
    families: dict[str, list[Any]]  # all that it has ever counted, and what their entries mean
    files: dict[str, tuple[int, int]] = {}  # the size and checksum of each, by its path in `folder`
    ends: dict[str, int] = {}  # a store that is not this far into the log would miss dropped rows

    def check(self, log_folder: Path) -> None:
        for name, (size, checksum) in self.files.items():
            check_file(log_folder / self.folder / name, size, checksum, RESTORE_OR_DROP)


class ClickOutage(msgspec.Struct, frozen=True):
    """A time in which far fewer clicks came than expected, so that no row's label is known."""

    start_us: int
    stop_us: int
    impressions: int
    clicks: int
    expected_clicks: float  # 0 if there has never been a click to expect from


class Labels(msgspec.Struct, frozen=True, kw_only=True):
    closed_us: int = 0  # the label watermark: impressions before it have had their whole window
    unlabelled: tuple[ClickOutage, ...] = ()

    @property
    def outage(self) -> ClickOutage | None:
        """The one that reaches the newest label. `click_outage` says if it is a real one."""
        return next((each for each in self.unlabelled if each.stop_us >= self.closed_us), None)


class Manifest(msgspec.Struct, frozen=True, kw_only=True, rename=STORED_NAMES):
    format: int = FORMAT_VERSION
    fingerprint: dict[str, Any] = {}  # the settings that give the stored values their meaning
    event_counts: EventCounts = msgspec.field(default_factory=EventCounts)
    newest_us: int = 0  # the stream's time: that of the newest event that is not an outlier
    hours: bytes = b""  # the recent traffic that the stream's time is judged by
    labels: Labels = Labels()
    sources: dict[str, Any] = {}  # how far each source has been read, in that source's own form
    tables: dict[str, Table] = {}
    horizon: Horizon = Horizon()
    checkpoint: RetentionCheckpoint | None = None

    @property
    def start_us(self) -> int:
        """The earliest moment that history can give."""
        return self.checkpoint.time_us if self.checkpoint else -END_OF_TIME_US

    def table(self, name: str) -> Table:
        return self.tables.get(name, Table())

    def ends(self, *names: str) -> dict[str, int]:
        return {name: self.table(name).stop for name in names}

    def replay_start(self, name: str) -> int:
        """From this row number on, the table has every row that it was given."""
        return max(
            self.table(name).first, self.checkpoint.ends.get(name, 0) if self.checkpoint else 0
        )


def require_replayable(
    database: Path, position: Mapping[str, int], log: Manifest, *names: str
) -> None:
    """A store whose position in these tables is outside the log cannot be brought up to date."""
    for name in names:
        start, stop, at = log.replay_start(name), log.table(name).stop, position.get(name, 0)
        if not start <= at <= stop:
            cause = f"it is at row {at:,} of {name}, and the log has {start:,} to {stop:,}"
            raise DamageError(database, cause, REBUILD)


def require_texts(database: Path, position: Mapping[str, int], log: Manifest) -> None:
    """The catalogue's texts are stored before the commit that logs them, so are never behind."""
    if log.format > 1 and position.get(CATALOGUE, 0) < log.table(CATALOGUE).stop:
        raise DamageError(database, "it lacks texts that the log has", REBUILD)


def read_manifest(folder: Path) -> Manifest:
    """An empty manifest if nothing has been committed."""
    path = folder / MANIFEST
    if manifest := read_record(path, Manifest, FORMAT_VERSION, RESTORE):
        return manifest
    # A writer makes the manifest before anything else, so look for it again.
    if (any(folder.glob("*.parquet")) or any(folder.parent.glob("counters/*"))) and not (
        path.exists() or (folder.parent / "incoming").exists()
    ):
        raise DamageError(path, "it is missing", RESTORE)
    return Manifest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_record(folder / MANIFEST, manifest)
