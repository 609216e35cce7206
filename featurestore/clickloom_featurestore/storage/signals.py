"""The small file by which a store's writer tells readers where its table is, and what has changed.

The writer locks it while its table is published, so a reader can tell a slow writer from a dead
one. Reading this loads no numerical library.
"""

import struct
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from clickloom_models.errors import ClickloomError

SIGNALS, FILTER = "signals", "key-filter"  # files in a store's folder
TOKEN, CHANGES, FLUSHES_MADE = 0, 1, 2  # the places of its 64-bit words
SIGNALS_BYTES = 24


class Signals(NamedTuple):
    token: int = 0  # names the table; 0 while none is published
    changes: int = 0
    flushes: int = 0


class UnrecoveredError(ClickloomError):
    """RocksDB lacks commits, and there is no table in memory that has them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return (
            f"{self.path} is behind the last commit: its writer was killed, or a file in it is "
            "damaged. Start the worker or `clickloom ingest` again, or run `clickloom rebuild`."
        )


def is_behind(position: Mapping[str, int], ends: Mapping[str, int]) -> bool:
    return any(position.get(table, 0) < end for table, end in ends.items())


def read_signals(path: Path) -> Signals:
    with suppress(FileNotFoundError):
        return Signals(*struct.unpack_from("qqq", path.read_bytes().ljust(SIGNALS_BYTES, b"\0")))
    return Signals()


def shared_folder(setting: str) -> Path:
    memory = Path("/dev/shm")
    return Path(setting) if setting else memory if memory.is_dir() else Path(tempfile.gettempdir())


def table_path(shared: Path, signals: Path, token: int) -> Path:
    """The inode keeps a copy of the state folder from finding the original's table."""
    return shared / f"clickloom-{signals.stat().st_ino:x}-{token:x}.table"


def is_table_of(signals: Path, table: Path) -> bool:
    return signals.exists() and table.name.startswith(f"clickloom-{signals.stat().st_ino:x}-")


def published_table(shared: Path, signals: Path) -> Path | None:
    """The table that readers use, whether its writer lives or not."""
    with suppress(FileNotFoundError):
        if (path := table_path(shared, signals, read_signals(signals).token)).exists():
            return path
    return None
