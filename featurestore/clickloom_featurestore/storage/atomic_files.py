"""Files that appear whole or not at all, even across a power cut, and the records in them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import xxhash

from clickloom_featurestore.storage.damage import DamageError
from clickloom_models.errors import ClickloomError

# What these fields are called in stored records.
STORED_NAMES = {"fingerprint": "shape", "event_counts": "tallies", "checkpoint": "base"}
_CHECKSUM = re.compile(rb',"checksum":"(.{16})"}', re.DOTALL)  # a record's last field
_CHECKSUM_BYTES = 31


class Format(msgspec.Struct):
    format: int


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a draft path to write; it takes the place of `path` if the block succeeds."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def encode_record(record: object) -> bytes:
    """A JSON object that ends with the checksum of its other fields."""
    fields = msgspec.json.encode(record)[:-1]
    return b'%b,"checksum":"%b"}' % (fields, xxhash.xxh3_64_hexdigest(fields).encode())


def write_record(path: Path, record: object) -> None:
    with replacing(path) as draft:
        draft.write_bytes(encode_record(record))


def _matches_checksum(text: bytes) -> bool:
    """Records of state format 1 have none."""
    found = _CHECKSUM.fullmatch(text[-_CHECKSUM_BYTES:])
    return not found or found[1] == xxhash.xxh3_64_hexdigest(text[:-_CHECKSUM_BYTES]).encode()


def decode_record[Record: msgspec.Struct](
    text: bytes, kind: type[Record], newest: int, place: Path | str, remedy: str
) -> Record:
    """The format is read first: a newer one may have other fields, and is not damage."""
    try:
        found = msgspec.json.decode(text, type=Format).format
        too_new = f"has format {found}, and this clickloom reads up to {newest}"
        if not _matches_checksum(text):
            also = (
                f"; it also {too_new}. Upgrade clickloom if that is right" if found > newest else ""
            )
            raise ValueError(f"it does not match its checksum{also}")
        if found > newest:
            raise ClickloomError(f"{place} {too_new}. Upgrade clickloom; it has not been touched.")
        return msgspec.json.decode(text, type=kind)
    except ValueError as error:
        raise DamageError(place, str(error), remedy) from error


def read_record[Record: msgspec.Struct](
    path: Path, kind: type[Record], newest: int, remedy: str
) -> Record | None:
    """None if there is no such file."""
    with suppress(FileNotFoundError):
        return decode_record(path.read_bytes(), kind, newest, path, remedy)
    return None


def read_hint[Record: msgspec.Struct](path: Path, kind: type[Record], newest: int) -> Record | None:
    """A record that its writer can make afresh. None if it is missing, damaged or too new."""
    with suppress(ClickloomError):
        return read_record(path, kind, newest, "")
    return None


def reserve_space(descriptor: int, size: int) -> None:
    """Size a file that will be mapped. Lack of room is an error here, and SIGBUS later."""
    os.ftruncate(descriptor, size)
    if hasattr(os, "posix_fallocate"):  # not on macOS
        os.posix_fallocate(descriptor, 0, size)
