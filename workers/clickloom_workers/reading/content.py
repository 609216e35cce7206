"""What a file holds, however it was packed: lines of UTF-8, or Parquet rows.

A *version* of a file is named by the size and digest of what it held then. One that starts with a
known version has grown from it.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import xxhash

from clickloom_workers.events.limits import MAX_RECORD_BYTES
from clickloom_workers.reading.parquet import as_json_lines, parquet_batches

CHUNK_BYTES = 8 << 20

# Bytes that point to damage more than to another encoding.
_NOT_TEXT = re.compile(rb"[\x00-\x08\xff]")
_OF_ROWS = ":rows"
_HASH_BYTES = 8
_HEAD_ROWS = 256
_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True, slots=True)
class _Stored:
    """The first `size` bytes of `file`, which may be growing."""

    name: str
    file: IO[bytes]
    size: int
    # What a line is called in messages.
    unit: str

    def _read(self, start: int, size: int) -> bytes:
        self.file.seek(start)
        return self.file.read(max(0, min(size, self.size - start)))

    def versions(self, known: Iterable[str]) -> list[str]:
        """The names of its prefixes that have a known version's size, and last that of it all."""
        digest, at, names = xxhash.xxh3_64(), 0, []
        for size in sorted({self.size, *(s for s in map(_size_of, known) if s <= self.size)}):
            for start in range(at, size, _BLOCK_BYTES):
                digest.update(self._read(start, min(_BLOCK_BYTES, size - start)))
            at = size
            names.append(f"{size}:{digest.hexdigest()}")
        return names


@dataclass(frozen=True, slots=True)
class TextContent(_Stored):
    is_json: bool

    def head(self, size: int) -> bytes:
        return self._read(0, size)

    def is_blank(self) -> bool:
        return self.size < 1 << 16 and not self.head(1 << 16).strip(codecs.BOM_UTF8 + b" \t\r\n")

    def chunks(self) -> Iterator[tuple[bytes, int]]:
        """Whole lines, and the bytes read so far. A line far past the limit is cut short.

        The first is small, so that a file of the wrong sort is refused quickly.
        """
        at = 0
        while at < self.size:
            size = CHUNK_BYTES if at else CHUNK_BYTES // 32
            stop = self._end_of_line(at + size)
            data = self._read(at, min(stop - at, size + MAX_RECORD_BYTES + 2))
            yield data if data.endswith(b"\n") else data + b"\n", stop
            at = stop

    def has_legacy_encoding(self) -> bool:
        """Whether nearly every line beyond ASCII is invalid UTF-8: a few are valid by chance.

        JSON is meant to be UTF-8, so one such line there is taken for damage.
        """
        lines = (line for data, _ in self.chunks() for line in data.split(b"\n"))
        valid = Counter(
            line.decode(errors="ignore").encode() == line
            for line in lines
            if not line.isascii() and not _NOT_TEXT.search(line)
        )
        return valid[False] > max(10 * valid[True], int(self.is_json))

    def was_cut_short(self, version: str) -> bool:
        """Whether the version ended in the middle of what is now a line."""
        last, following = self._read(_size_of(version) - 1, 2)
        return last not in b"\r\n" and following not in b"\r\n"

    def _end_of_line(self, at: int) -> int:
        while block := self._read(at, 1 << 16):
            if length := block.find(b"\n") + 1:
                return at + length
            at += len(block)
        return self.size


@dataclass(frozen=True, slots=True)
class ParquetContent(_Stored):
    """`file` holds a hash of each row, so that a file's version does not depend on its encoding."""

    parquet: IO[bytes]

    def head(self, size: int) -> bytes:
        """As JSON Lines."""
        head = b""
        for rows in parquet_batches(self.parquet):
            for first in range(0, len(rows), _HEAD_ROWS):
                if len(head := head + as_json_lines(rows.slice(first, _HEAD_ROWS))) >= size:
                    return head[:size]
        return head

    def is_blank(self) -> bool:
        return not self.size

    def chunks(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        at = 0
        for rows in parquet_batches(self.parquet):
            yield rows, (at := at + len(rows) * _HASH_BYTES)

    def versions(self, known: Iterable[str]) -> list[str]:
        own = _Stored.versions(self, (name for name in known if name.endswith(_OF_ROWS)))
        return [name + _OF_ROWS for name in own]

    def was_cut_short(self, version: str) -> bool:
        return False


Content = TextContent | ParquetContent


def reaches(version: str, lines: bytes) -> bool:
    """Whether the version is long enough to hold `lines`, which are the content's first."""
    size = lines.count(b"\n") * _HASH_BYTES if version.endswith(_OF_ROWS) else len(lines)
    return size <= _size_of(version)


def _size_of(version: str) -> int:
    return int(version.partition(":")[0])
