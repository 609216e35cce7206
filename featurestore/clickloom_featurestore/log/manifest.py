"""The manifest: which files make up the log, and how far each source has been read."""

from pathlib import Path
from typing import Any

import msgspec

from clickloom_featurestore.durable import decode_record, write_record
from clickloom_models.errors import ClickloomError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
END_OF_TIME_US = 1 << 62


class Tallies(msgspec.Struct):
    """Every event read is in exactly one of these."""

    impressions: int = 0
    clicks: int = 0
    duplicates: int = 0
    orphan_clicks: int = 0
    late_clicks: int = 0
    ads: int = 0
    rejected: int = 0
    ignored: int = 0

    def plus(self, other: "Tallies", sign: int = 1) -> "Tallies":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Tallies(*(mine + sign * theirs for mine, theirs in pairs))


class Segment(msgspec.Struct, frozen=True, array_like=True):
    """A Parquet file of the rows numbered from `first` up to `stop`, never changed once listed."""

    file: str
    first: int
    stop: int
    min_us: int
    max_us: int
    merges: int = 0


class Table(msgspec.Struct, frozen=True):
    stop: int = 0  # the number that the next row gets
    segments: tuple[Segment, ...] = ()


class Horizon(msgspec.Struct, frozen=True, kw_only=True):
    """Nothing can be added to the log before this moment, which never moves back."""

    time_us: int = -END_OF_TIME_US
    step_us: int = 0  # 0 while retention is off
    traffic: dict[int, int] = {}  # impression events, by the number of their step in time
    unreviewed: int = 0


class Base(msgspec.Struct, frozen=True):
    """A folder of the counters as of a moment. Rows before that are dropped from the log."""

    folder: str
    time_us: int
    families: dict[str, list[Any]]  # all that it has ever counted, and what their cells mean


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT_VERSION
    shape: dict[str, Any] = {}  # the settings that shaped the state
    tallies: Tallies = msgspec.field(default_factory=Tallies)
    newest_us: int = 0
    sources: dict[str, Any] = {}
    tables: dict[str, Table] = {}
    horizon: Horizon = Horizon()
    base: Base | None = None

    @property
    def start_us(self) -> int:
        """The earliest moment that history can give."""
        return self.base.time_us if self.base else -END_OF_TIME_US

    def table(self, name: str) -> Table:
        return self.tables.get(name, Table())

    def ends(self, *names: str) -> dict[str, int]:
        return {name: self.table(name).stop for name in names}


def read_manifest(folder: Path) -> Manifest:
    """An empty manifest if nothing has been committed."""
    path = folder / MANIFEST
    if not path.exists():
        if any(folder.glob("*.parquet")):
            raise ClickloomError(f"{path} is missing. Restore the state folder from a backup.")
        return Manifest()
    remedy = "Restore the state folder from a backup."
    return decode_record(path.read_bytes(), Manifest, FORMAT_VERSION, path, remedy)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_record(folder / MANIFEST, manifest)
