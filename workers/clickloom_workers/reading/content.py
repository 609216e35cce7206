"""What a file holds, however it was packed: lines of UTF-8, or Parquet rows.

A *version* of a file is named by the size and digest of what it held then. One that starts with a
known version has grown from it.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import xxhash

from clickloom_workers.events.limits import MAX_RECORD_BYTES
from clickloom_workers.events.records import Parsed
from clickloom_workers.reading.parquet import HASH_BYTES, as_json_lines, parquet_batches

CHUNK_BYTES = 8 << 20

# Bytes that point to damage more than to another encoding.
_NOT_TEXT = re.compile(rb"[\x00-\x08\xff]")
_OF_ROWS = ":rows"
_HEAD_ROWS = 256
_BLOCK_BYTES = 1 << 18


class Block(NamedTuple):
    """A chunk of a file. A record's number is that of its first line, from 0."""

    stop: int  # the number after its last line
    parsed: Iterable[Parsed]
    raw: Callable[[int], bytes]  # a record, in a form that can be read again


@dataclass(frozen=True, slots=True)
class Content:
    """The first `size` bytes of `file`, which may be growing.

    For Parquet, `file` holds a hash of each row, so that its version does not depend on encodings.
    """

    name: str
    file: IO[bytes]
    size: int
    unit: str  # what a line is called in messages
    is_table: bool = False
    parquet: IO[bytes] | None = None

    def head(self, size: int) -> bytes:
        """Parquet comes as JSON Lines."""
        head = b"" if self.parquet else self._read(0, size)
        for rows in parquet_batches(self.parquet, _HEAD_ROWS) if self.parquet else ():
            if len(head := head + as_json_lines(rows)) >= size:
                break
        return head[:size]

    def chunks(self) -> Iterator[tuple[Any, int]]:
        """Whole lines or rows, and the bytes read so far. A line far past the limit is cut short.

        The first is small, so that a file of the wrong sort is refused quickly.
        """
        at = 0
        for rows in parquet_batches(self.parquet) if self.parquet else ():
            yield rows, (at := at + len(rows) * HASH_BYTES)
        while at < self.size:
            size = CHUNK_BYTES if at else CHUNK_BYTES // 32
            start, at = at, at + size
            while (block := self._read(at, 1 << 16)) and b"\n" not in block:
                at += len(block)
            at = min(at + block.find(b"\n") + 1, self.size)
            data = self._read(start, min(at - start, size + MAX_RECORD_BYTES + 2))
            yield data if data.endswith(b"\n") else data + b"\n", at

    def versions(self, known: Collection[str], salt: bytes) -> list[str]:
        """The names of its prefixes that have a known version's size, and last that of it all."""
        suffix = _OF_ROWS if self.parquet else ""
        sizes = (_size_of(name) for name in known if name.endswith(_OF_ROWS) == bool(suffix))
        digest, at, names = xxhash.xxh3_64(salt), 0, []
        for size in sorted({self.size, *(size for size in sizes if size <= self.size)}):
            for start in range(at, size, _BLOCK_BYTES):
                digest.update(self._read(start, min(_BLOCK_BYTES, size - start)))
            names.append(f"{(at := size)}:{digest.hexdigest()}{suffix}")
        return names

    def was_cut_short(self, version: str) -> bool:
        """Whether the version ended in the middle of what is now a line."""
        return not self.parquet and not set(self._read(_size_of(version) - 1, 2)) & set(b"\r\n")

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
        return valid[False] > max(10 * valid[True], not self.is_table)

    def _read(self, start: int, size: int) -> bytes:
        self.file.seek(start)
        return self.file.read(max(0, min(size, self.size - start)))


def reaches(version: str, lines: bytes) -> bool:
    """Whether the version is long enough to hold `lines`, which are the content's first."""
    size = lines.count(b"\n") * HASH_BYTES if version.endswith(_OF_ROWS) else len(lines)
    return size <= _size_of(version)


def _size_of(version: str) -> int:
    return int(version.partition(":")[0])
