"""File locks. The system drops them when their process dies, so none is ever stale."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def try_lock(file: BinaryIO | int, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _opened(path: Path) -> Iterator[int | None]:
    """A file or a folder, which needs no right to write. None if it does not exist."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        yield None
        return
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_locked(path: Path) -> bool:
    """Whether anyone holds the exclusive lock."""
    with _opened(path) as file:
        return file is not None and not try_lock(file, fcntl.LOCK_SH)


def is_shared(path: Path) -> bool:
    with _opened(path) as file:
        return file is not None and not try_lock(file, fcntl.LOCK_EX)


@contextmanager
def try_exclusive(path: Path) -> Iterator[bool]:
    """Take the lock if it is free, and say whether it was."""
    with path.open("ab") as file:
        yield try_lock(file, fcntl.LOCK_EX)


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Wait for the lock."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def shared(path: Path) -> Iterator[None]:
    """With no such file, there is no writer to exclude."""
    with _opened(path) as file:
        if file is not None:
            fcntl.flock(file, fcntl.LOCK_SH)
        yield
