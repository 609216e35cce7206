"""Files that appear whole or not at all, even across a power cut, and the records in them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from clickloom_models.errors import ClickloomError

_Record = TypeVar("_Record", bound=msgspec.Struct)


class _Format(msgspec.Struct):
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


def write_record(path: Path, record: msgspec.Struct) -> None:
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.encode(record))


def decode_record(
    text: bytes, kind: type[_Record], newest: int, place: object, remedy: str
) -> _Record:
    """The format is read first: a newer one may have other fields, and is not damage."""
    try:
        if (found := msgspec.json.decode(text, type=_Format).format) > newest:
            raise ClickloomError(
                f"{place} has format {found}, and this clickloom reads up to {newest}. "
                "Upgrade clickloom; it has not been touched."
            )
        return msgspec.json.decode(text, type=kind)
    except ValueError as error:
        raise ClickloomError(f"{place} is damaged ({error}). {remedy}") from error


def read_hint(path: Path, kind: type[_Record], newest: int) -> _Record | None:
    """A record that its writer can make afresh. None if it is missing, damaged or too new."""
    with suppress(FileNotFoundError, ClickloomError):
        return decode_record(path.read_bytes(), kind, newest, path, "")
    return None


def reserve_space(descriptor: int, size: int) -> None:
    """Size a file that will be mapped. Lack of room is an error here, and SIGBUS later."""
    os.ftruncate(descriptor, size)
    if hasattr(os, "posix_fallocate"):  # not on macOS
        os.posix_fallocate(descriptor, 0, size)
