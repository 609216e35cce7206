"""Any file as its content: unpacked, in UTF-8, and with a record on each line."""

import codecs
import io
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import polars as pl
import pyarrow as pa
from isal import igzip, isal_zlib

from clickloom_models.errors import ClickloomError
from clickloom_workers.reading.content import Content, ParquetContent, TextContent
from clickloom_workers.reading.inputs import Input
from clickloom_workers.reading.json_arrays import one_record_a_line
from clickloom_workers.reading.parquet import parquet_batches, row_hashes

_BLOCK_BYTES = 1 << 20
_IN_MEMORY_BYTES = 16 << 20

_BOMS = {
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
_JSON_LINE = re.compile(rb'(?:\A|\n)[ \t]*\{[ \t]*["}]')


@contextmanager
def open_content(source: Input, encoding: str, scratch: Path) -> Iterator[Content]:
    try:
        with ExitStack() as stack:
            yield _checked_unpack(source, encoding, scratch, stack)
    except MemoryError:
        advice = "Allow more, or export it without its largest values."
        raise ClickloomError(f"{source.name}: out of memory while reading it. {advice}") from None


def _checked_unpack(source: Input, encoding: str, scratch: Path, stack: ExitStack) -> Content:
    try:
        return _unpack(source, encoding, scratch, stack)
    except UnicodeError as error:
        problem, advice = f": {error}", "Set input.encoding to the file's encoding."
    except MemoryError:  # Arrow's is an ArrowException too
        raise
    except _DAMAGE as error:
        problem = f" is damaged or cut short: {error}"
        advice = "Copy it again, or wait until it is written."
    except pl.exceptions.PolarsError as error:
        problem = " cannot be read: " + str(error).partition("\n")[0]
        advice = "Export it without that column, or with it as text."
    except OSError as error:
        problem = f": {error.strerror or error}"
        advice = "Check that it is whole and readable, and that the disk has room."
    raise ClickloomError(f"{source.name}{problem}. {advice}")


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
    encoding = next((name for bom, name in _BOMS.items() if head.startswith(bom)), encoding)
    if head.startswith(_ARCHIVES):
        raise ClickloomError(
            f"{source.name} is an archive, a workbook or another format that is not read. "
            "Unpack it, or save it as CSV, JSON Lines or Parquet."
        )
    if head.startswith(b"PAR1"):
        hashes = stored(row_hashes(rows).tobytes() for rows in parquet_batches(file))
        return ParquetContent(source.name, hashes, hashes.seek(0, io.SEEK_END), "row", file)
    if codecs.lookup(encoding).name != "utf-8":
        file = stored(text.encode() for text in codecs.iterdecode(_blocks(file), encoding))

    head = _head(file).removeprefix(codecs.BOM_UTF8)
    if (is_array := _JSON_ARRAY.match(head)) or _INDENTED_OBJECT.match(head):
        file, unit = stored(one_record_a_line(_blocks(file), is_array=bool(is_array))), "record"
    elif b"\r" in head.rstrip() and b"\n" not in head:
        file = stored(block.replace(b"\r", b"\n") for block in _blocks(file))
    is_json = unit != "line" or head.lstrip().startswith(b"{") or _is_mostly_json(head)
    return TextContent(source.name, file, file.seek(0, io.SEEK_END), unit, is_json)


def _is_mostly_json(head: bytes) -> bool:
    return 2 * len(_JSON_LINE.findall(head)) >= max(1, sum(map(bool, head.splitlines())))


def _head(file: IO[bytes]) -> bytes:
    head = file.read(1 << 16)
    file.seek(0)
    return head


def _blocks(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(file.read, _BLOCK_BYTES), b"")
