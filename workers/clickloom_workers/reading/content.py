"""Any file as lines of UTF-8: JSON Lines, or a delimited table.

Files are recognised, and seen to have grown, by these lines and not by how they were packed.
"""

import codecs
import io
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from isal import igzip, isal_zlib

from clickloom_models.errors import ClickloomError
from clickloom_workers.reading.inputs import Input
from clickloom_workers.reading.json_arrays import one_record_a_line
from clickloom_workers.reading.limits import MAX_RECORD_BYTES
from clickloom_workers.reading.parquet import parquet_lines

CHUNK_BYTES = 8 << 20
_BLOCK_BYTES = 1 << 20
_IN_MEMORY_BYTES = 16 << 20

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
_ARCHIVES = (b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\xd0\xcf\x11\xe0", b"Obj\x01", b"ARROW1")
_DAMAGE: tuple[Any, ...] = (EOFError, isal_zlib.error, igzip.BadGzipFile, pa.ArrowException)
# A list on the first line, with an object on the next, is a bad record in JSON Lines.
_JSON_ARRAY = re.compile(rb"(?!\s*+\[.*\]\s*\n\{)\s*+\[\s*(?:[{\]]|null)")
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t\r]*\n\s*"')
# Bytes that point to damage more than to another encoding.
_NOT_TEXT = re.compile(rb"[\x00-\x08\xff]")
_JSON_LINE = re.compile(rb'(?:\A|\n)[ \t]*\{[ \t]*["}]')


@dataclass(frozen=True, slots=True)
class Content:
    """The first `size` bytes of `file`, which may be growing."""

    name: str
    file: IO[bytes]
    size: int
    is_json: bool
    # What a line is called in messages.
    unit: str

    def read(self, start: int, size: int) -> bytes:
        self.file.seek(start)
        return self.file.read(max(0, min(size, self.size - start)))

    def is_blank(self) -> bool:
        return self.size < 1 << 16 and not self.read(0, 1 << 16).strip(codecs.BOM_UTF8 + b" \t\r\n")

    def chunks(self) -> Iterator[tuple[bytes, int]]:
        """Whole lines, and the bytes read so far. A line far past the limit is cut short.

        The first is small, so that a file of the wrong sort is refused quickly.
        """
        at = 0
        while at < self.size:
            size = CHUNK_BYTES if at else CHUNK_BYTES // 32
            stop = self._end_of_line(at + size)
            data = self.read(at, min(stop - at, size + MAX_RECORD_BYTES + 2))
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

    def _end_of_line(self, at: int) -> int:
        while block := self.read(at, 1 << 16):
            if length := block.find(b"\n") + 1:
                return at + length
            at += len(block)
        return self.size


@contextmanager
def open_content(source: Input, encoding: str, scratch: Path) -> Iterator[Content]:
    with ExitStack() as stack:
        try:
            content = _unpack(source, encoding, scratch, stack)
        except UnicodeError as error:
            advice = "Set input.encoding to the file's encoding."
            raise ClickloomError(f"{source.name}: {error}. {advice}") from None
        except MemoryError:
            raise _out_of_memory(source) from None
        except _DAMAGE as error:
            advice = "Copy it again, or wait until it is written."
            raise ClickloomError(
                f"{source.name} is damaged or cut short: {error}. {advice}"
            ) from None
        except OSError as error:
            advice = "Check that it is whole and readable, and that the disk has room."
            raise ClickloomError(f"{source.name}: {error.strerror or error}. {advice}") from None
        try:
            yield content
        except MemoryError:
            raise _out_of_memory(source) from None


def _out_of_memory(source: Input) -> ClickloomError:
    return ClickloomError(
        f"{source.name}: out of memory while reading it. Allow more, or export it without its "
        "largest values."
    )


def _unpack(source: Input, encoding: str, scratch: Path, stack: ExitStack) -> Content:
    def stored(blocks: Iterator[bytes]) -> IO[bytes]:
        copy = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(scratch))  # noqa: SIM115
        stack.enter_context(copy)
        for block in blocks:
            copy.write(block)
        copy.seek(0)
        return copy

    file = stack.enter_context(source.open())
    if not source.is_local_file:
        file = stored(_blocks(file))
    if _head(file).startswith(b"\x1f\x8b"):
        file = stored(_blocks(igzip.IGzipFile(fileobj=file, mode="rb")))
    elif _head(file).startswith(_ZSTD):
        file = stored(_blocks(pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd")))

    head, unit = _head(file), "line"
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), encoding)
    if head.startswith(_ARCHIVES):
        raise ClickloomError(
            f"{source.name} is an archive, a workbook or another format that is not read. "
            "Unpack it, or save it as CSV, JSON Lines or Parquet."
        )
    if head.startswith(b"PAR1"):
        file, unit = stored(parquet_lines(file)), "row"
    elif codecs.lookup(encoding).name != "utf-8":
        file = stored(text.encode() for text in codecs.iterdecode(_blocks(file), encoding))

    head = _head(file).removeprefix(codecs.BOM_UTF8)
    if (is_array := _JSON_ARRAY.match(head)) or _INDENTED_OBJECT.match(head):
        file, unit = stored(one_record_a_line(_blocks(file), is_array=bool(is_array))), "record"
    elif b"\r" in head.rstrip() and b"\n" not in head:
        file = stored(block.replace(b"\r", b"\n") for block in _blocks(file))
    is_json = unit != "line" or head.lstrip().startswith(b"{") or _is_mostly_json(head)
    return Content(source.name, file, file.seek(0, io.SEEK_END), is_json, unit)


def _is_mostly_json(head: bytes) -> bool:
    return 2 * len(_JSON_LINE.findall(head)) >= max(1, sum(map(bool, head.splitlines())))


def _head(file: IO[bytes]) -> bytes:
    head = file.read(1 << 16)
    file.seek(0)
    return head


def _blocks(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(file.read, _BLOCK_BYTES), b"")
