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
from clickloom_workers.reading.content import Content
from clickloom_workers.reading.inputs import Input
from clickloom_workers.reading.json_arrays import needs_line_breaks, one_record_a_line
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
_JSON_LINE = re.compile(rb'(?:\A|\n)[ \t]*\{[ \t]*["}]')


@contextmanager
def open_content(source: Input, encoding: str, scratch: Path) -> Iterator[Content]:
    try:
        with ExitStack() as stack:
            yield _unpack(source, encoding, scratch, stack)
        return
    except MemoryError:  # Arrow's is an ArrowException too
        problem, advice = ": out of memory", "Allow more, or export it without its largest values."
    except UnicodeError as error:
        problem, advice = f": {error}", "Set input.encoding to the file's encoding."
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
        return Content(source.name, hashes, hashes.seek(0, io.SEEK_END), "row", parquet=file)
    if codecs.lookup(encoding).name != "utf-8":
        file = stored(text.encode() for text in codecs.iterdecode(_blocks(file), encoding))

    head = _head(file).removeprefix(codecs.BOM_UTF8)
    if needs_line_breaks(head):
        texts = codecs.iterdecode(_blocks(file), "utf-8", "surrogateescape")
        file, unit = stored(one_record_a_line(texts)), "record"
    elif b"\r" in head.rstrip() and b"\n" not in head:
        file = stored(block.replace(b"\r", b"\n") for block in _blocks(file))
    size = file.seek(0, io.SEEK_END) if head.strip() or len(head) > 1 << 15 else 0
    is_json = not size or unit != "line" or head.lstrip().startswith(b"{") or _is_mostly_json(head)
    return Content(source.name, file, size, unit, is_table=not is_json)


def _is_mostly_json(head: bytes) -> bool:
    return 2 * len(_JSON_LINE.findall(head)) >= max(1, sum(map(bool, head.splitlines())))


def _head(file: IO[bytes]) -> bytes:
    head = file.read(1 << 16)
    file.seek(0)
    return head


def _blocks(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(file.read, _BLOCK_BYTES), b"")
