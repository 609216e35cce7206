"""Which lines of which files have been committed.

A file is known by its content. One that starts with a known content has grown from it, and only the
lines after that are new. A run commits events in the order of their sort keys, so its progress is
the last key committed: its cut. An event's key is (time and kind, line and place in its request).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import xxhash

from clickloom_models.hashing import combine_each
from clickloom_models.jit import Array
from clickloom_workers.events.layouts import Layout
from clickloom_workers.reading.content import Content, reaches
from clickloom_workers.reading.file_reader import FileReader, NameRows
from clickloom_workers.reading.sorting import Key

ORDINAL_BITS = 16
NOTHING_COMMITTED = (-2, 0)
SET_ASIDE = -1  # in place of a time, so that rejects and ignored records come first
# Files that start with the same lines, this many of them distinct, are copies of one export.
_START_LINES = 8
_START_BYTES = 1 << 20


@dataclass(slots=True)
class Version:
    """The lines that a file gained between two readings."""

    name: str
    first: int
    lines: int
    # Of its events, those with keys up to this are committed. None once they all are.
    cut: Key | None
    # If it had records of unknown types, a hash of the types that were known.
    known_types: int = 0
    # Where line 0 of the file is, among all the lines of this run.
    line_offset: int = 0


@dataclass(frozen=True, slots=True)
class Span:
    """Lines to read: from `first`, up to `stop` if there is a later version."""

    first: int
    stop: int | None
    version: Version
    # The version that first held these lines.
    origin: Version


class FileVersions:
    """Stored as name: [first, lines, known types], followed by the cut while there is one."""

    def __init__(self, stored: Mapping[str, Any], layout: Layout) -> None:
        types = repr((layout.paths["type"], sorted(layout.types.items())))
        self._known_types = xxhash.xxh32_intdigest(types.encode())
        self._versions = {
            name: Version(name, first, lines, (cut[0], cut[1]) if cut else None, known_types)
            for name, (first, lines, known_types, *cut) in stored.items()
        }
        self._in_this_run: set[str] = set()
        self.salt = b""  # the folder values that are part of the last file claimed
        self._lines = 0  # of the files that this run has read

    @property
    def has_new_lines(self) -> bool:
        return bool(self._in_this_run)

    def claim(self, content: Content, partition: Mapping[str, str | None]) -> list[Span]:
        """The lines that no earlier run has finished, and no earlier file of this run holds.

        The values in its folders' names are part of a file, unless it was first read without them.
        """
        names, self.salt = content.versions(self._versions, b""), b""
        if partition and self._versions.keys().isdisjoint(names):
            self.salt = repr(sorted(partition.items())).encode()
            names = content.versions(self._versions, self.salt)
        chain = [self._versions[name] for name in names if name in self._versions]
        if names[-1] not in self._versions:
            first = chain[-1].lines - content.was_cut_short(chain[-1].name) if chain else 0
            chain.append(Version(names[-1], first, first, NOTHING_COMMITTED))
            self._versions[names[-1]] = chain[-1]
        spans: list[Span] = []
        for at, version in enumerate(chain):
            stop = min((later.first for later in chain[at + 1 :]), default=None)
            if version.known_types not in (0, self._known_types):
                # Ignored records may have a known type now. The others will be duplicates.
                version.cut, version.known_types = NOTHING_COMMITTED, 0
            if version.cut is None or version.name in self._in_this_run:
                continue
            if stop is not None and stop <= version.first:
                continue
            self._in_this_run.add(version.name)
            version.line_offset, first = self._lines, version.first
            if at and first and first == chain[at - 1].lines - 1:
                # A line that was half written keeps its generated id, in case it was counted then.
                spans.append(Span(first, first + 1, version, chain[at - 1]))
                first += 1
            spans.append(Span(first, stop, version, version))
        return spans

    def uncommitted(
        self,
        spans: list[Span],
        rows: pl.DataFrame,
        major: Array | int,
        lines: Array,
        ordinals: Array | int,
    ) -> pl.DataFrame:
        """The rows that are yet to be committed, with their keys in this run."""
        major, minor = np.full(len(rows), major), lines << ORDINAL_BITS | ordinals
        wanted = np.zeros(len(lines), np.bool_)
        for span in spans:
            cut_major, cut_minor = span.version.cut or NOTHING_COMMITTED
            inside = (lines >= span.first) & (span.stop is None or lines < span.stop)
            wanted |= inside & ((major > cut_major) | (major == cut_major) & (minor > cut_minor))
        keys = [
            pl.Series("major", major),
            pl.Series("minor", minor + (self._lines << ORDINAL_BITS)),
        ]
        rows = rows.hstack(keys)
        return rows if wanted.all() else rows.filter(wanted)

    def record(self, spans: list[Span], lines: int, *, has_ignored: bool) -> None:
        """Record how many lines the file had, and whether any had an unknown type."""
        self._lines += lines
        if spans[-1].stop is None:
            spans[-1].version.lines = lines
        for span in spans:
            span.version.known_types = self._known_types if has_ignored else 0

    def stored(self, cut: Key | None) -> dict[str, list[int]]:
        """The versions once this run has committed up to `cut`, or everything."""
        entries = {}
        for name, version in self._versions.items():
            own = version.cut
            if own and name in self._in_this_run:
                own = cut and max(own, (cut[0], cut[1] - (version.line_offset << ORDINAL_BITS)))
            entries[name] = [version.first, version.lines, version.known_types, *(own or ())]
        return entries


def row_namer(file: FileReader, spans: list[Span], salt: bytes) -> NameRows:
    """An id is a hash of the file's first lines, the row's line and its timestamp.

    A shorter or corrected copy then gives the same ids. A version with too few distinct lines to
    identify it is seeded by its whole content.
    """
    *lines, _ = file.content.head(_START_BYTES).split(b"\n")
    distinct, start = set(), b""
    for at, line in enumerate(lines):
        if at >= (file.table.header_lines if file.table else 0):
            distinct.add(line)
        if len(distinct) == _START_LINES:
            start = b"\n".join([*lines[: at + 1], b""])
            break
    origins = (span.origin.name for span in spans)
    starts = (start + salt if start and reaches(name, start) else name.encode() for name in origins)
    seeds = np.array(list(map(xxhash.xxh3_64_intdigest, starts)), np.uint64)

    def name_rows(lines: Array, stamps: Array) -> pl.Series:
        owners = np.searchsorted([span.first for span in spans[1:]], lines, side="right")
        places = combine_each(seeds[owners], lines.astype(np.uint64) + np.uint64(1))
        return pl.Series(combine_each(places, stamps)).cast(pl.String)

    return name_rows
