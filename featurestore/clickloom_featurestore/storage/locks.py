"""File locks. The system drops them when their process dies, so none is ever stale."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(path: Path) -> bool:
    """Whether anyone holds the file's exclusive lock."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return not try_lock(file, fcntl.LOCK_SH)
    return False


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
    """It needs no right to write. With no such file, no writer has come to exclude."""
    with ExitStack() as held:
        with suppress(FileNotFoundError):
            fcntl.flock(held.enter_context(path.open("rb")), fcntl.LOCK_SH)
        yield
