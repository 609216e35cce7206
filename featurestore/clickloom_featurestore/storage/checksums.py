"""Checksums of files that never change once written. A process reads each through only once."""

import mmap
import os
from functools import lru_cache
from pathlib import Path

import xxhash

from clickloom_featurestore.storage.damage import REBUILD, DamageError, noted

TRAILER_BYTES = 8
_CHUNK_BYTES = 1 << 20
_MISMATCH = "it does not match its checksum"


def file_version(status: os.stat_result) -> tuple[int, ...]:
    """Changes whenever the file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def checksum_of(path: Path, size: int) -> int:
    """Of the file's first `size` bytes."""
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(min(size - file.tell(), _CHUNK_BYTES)):
            digest.update(chunk)
    return digest.intdigest()


@lru_cache(maxsize=1 << 14)
def _remembered(path: Path, size: int, version: tuple[int, ...]) -> int:
    return checksum_of(path, size)


def check_file(path: Path, size: int | None, checksum: int, remedy: str, whole: bool = True) -> int:
    """Against what another file records: its size if given, and if `whole` its checksum too.

    Returns its size.
    """
    try:
        status = path.stat()
    except FileNotFoundError:
        raise noted(path, "it is missing", remedy) from None
    if size not in (None, status.st_size):
        raise noted(path, f"it has {status.st_size:,} bytes, not {size:,}", remedy)
    if whole and size and _remembered(path, size, file_version(status)) != checksum:
        raise noted(path, _MISMATCH, remedy)
    return status.st_size


def trailer_of(content: memoryview) -> bytes:
    """What ends a file that carries its own checksum."""
    return xxhash.xxh3_64_digest(content)


def append_trailer(path: Path) -> None:
    with path.open("r+b") as file:
        trailer = trailer_of(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        file.seek(0, os.SEEK_END)
        file.write(trailer)


def map_checked(path: Path) -> memoryview:
    """The whole of a derived file that ends with its checksum."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > TRAILER_BYTES:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            if trailer_of(content[:-TRAILER_BYTES]) == content[-TRAILER_BYTES:]:
                return content
    raise DamageError(path, _MISMATCH, REBUILD)
