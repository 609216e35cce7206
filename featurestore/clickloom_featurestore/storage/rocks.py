"""Opening RocksDB, as its one writer or as a reader in another process, and naming its damage."""

import os
import re
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from rocksdict import (
    AccessType,
    BlockBasedOptions,
    DBCompactionStyle,
    DBCompressionType,
    Options,
    Rdict,
)

from clickloom_featurestore.storage.damage import REBUILD, DamageError, noted
from clickloom_models.errors import ClickloomError

DATABASE, TEXTS = "rocksdb", "texts"  # folders in a store's own
POSITION_KEY = bytes(8)  # how far into the log the database is; no other key is 0
FLUSHES = "flushes"  # in a position: how many files the writer has added
_DAMAGE = re.compile("Corruption|No such file or directory|Try again|does not exist")
_ATTEMPTS = 5


def rocks_options() -> Options:
    blocks = BlockBasedOptions()
    blocks.set_bloom_filter(10, False)
    # Keys are hashes, and what is read goes into a table: no block is wanted twice.
    blocks.disable_cache()
    blocks.set_block_size(2048)
    blocks.set_block_restart_interval(8)
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(DBCompressionType.none())
    options.set_compaction_style(DBCompactionStyle.universal())
    options.set_level_zero_file_num_compaction_trigger(12)
    options.set_max_open_files(-1)  # a secondary must hold files that the writer may delete
    options.set_keep_log_file_num(2)
    return options


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """rocksdict raises a plain `Exception` for everything, with RocksDB's message."""
    try:
        yield
    except Exception as error:
        if type(error) is not Exception or not _DAMAGE.search(str(error)):
            raise
        raise noted(path, " ".join(str(error).split()), REBUILD) from error


def _open(path: Path, access: AccessType) -> Rdict:
    # Unless its family is named, a database that exists is opened without its Bloom filters.
    families = {"default": rocks_options()}
    return Rdict(str(path), rocks_options(), families, access)


def open_writer(path: Path) -> Rdict:
    if any(path.glob("*.sst")) and not (path / "CURRENT").exists():  # it would start a new one
        raise noted(path, "its file CURRENT is missing", REBUILD)
    with naming_damage(path):
        return _open(path, AccessType.read_write())


def open_read_only(path: Path) -> Rdict:
    """Unlike a secondary, it fails on a file that is missing or cut short."""
    if not (path / "CURRENT").exists():
        raise noted(path, "its file CURRENT is missing", REBUILD)
    for _ in range(10 * _ATTEMPTS):
        before = _edits_state(path)
        with suppress(Exception):
            return _open(path, AccessType.read_only(False))
        if _edits_state(path) == before:  # else a writer replaced files meanwhile
            break
    with naming_damage(path):
        return _open(path, AccessType.read_only(False))


def _edits_state(path: Path) -> dict[str, int | None]:
    statuses = {file.name: _status(file) for file in path.iterdir() if file.name != "LOG"}
    return {name: status and status.st_size for name, status in statuses.items()}


def position_of(database: Rdict) -> dict[str, int]:
    return msgspec.json.decode(database.get(POSITION_KEY) or b"{}")


def require_end(database: Rdict, last_key: bytes) -> None:
    """Call it when an iterator ends: rocksdict's end silently at a damaged block."""
    cursor = database.iter()
    cursor.seek(last_key)
    if cursor.valid():
        cursor.next()
    try:
        cursor.status()
    finally:
        del cursor  # or a traceback would keep the database open, and locked


def read_through(database: Rdict) -> None:
    """Read every block, which RocksDB checks against its checksum."""
    keys: deque[bytes] = deque(database.keys(), maxlen=1)  # type: ignore[arg-type]
    require_end(database, keys[0] if keys else POSITION_KEY)


@dataclass
class _Following:
    lock: threading.Lock = field(default_factory=threading.Lock)
    database: Rdict | None = None
    change: object = None
    identity: tuple[int, int] | None = None
    flushes: int = 0


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


class Secondary:
    """A read-only follower, opened on first use in each process. Safe across threads and forks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._signals = _status(path.with_name("signals"))  # a new fingerprint gets a new file
        # A parent's instance is neither used nor closed in a child, which lacks its threads.
        self._by_process: dict[int, _Following] = {}

    def get(self, keys: list[bytes], change: object, flushes: int = 0) -> list[bytes | None]:
        """Values that are no older than the writer's latest change; `change` identifies that.

        `flushes` is how many the writer is known to have made. A secondary passes over a damaged
        file in silence, and shows an earlier state with fewer.
        """
        process = os.getpid()
        own = self._by_process.get(process) or self._by_process.setdefault(process, _Following())
        with own.lock:
            try:
                if own.database is None or change != own.change or own.flushes < flushes:
                    self._catch_up(own, flushes)
                own.change = change
                return own.database.get(keys)  # type: ignore[union-attr, arg-type, return-value]
            except Exception:
                with naming_damage(self._path):  # only now, since every lookup comes here
                    raise

    def position(self, change: object) -> dict[str, int]:
        return msgspec.json.decode(self.get([POSITION_KEY], change)[0] or b"{}")

    def _catch_up(self, own: _Following, flushes: int) -> None:
        for attempt in range(_ATTEMPTS):
            time.sleep(0.01 * attempt)  # the writer may be replacing files
            identity, database, own.database = self._identity(), own.database, None
            with suppress(Exception):
                if database is None or identity != own.identity:  # as after `forget`
                    database = self._open()
                else:
                    database.try_catch_up_with_primary()
                if (found := position_of(database).get(FLUSHES, 0)) >= flushes:
                    own.database, own.identity, own.flushes = database, identity, found
                    return
        found = position_of(open_read_only(self._path)).get(FLUSHES, 0)  # this names the file
        if found < flushes:
            raise DamageError(self._path, f"it has {found} of {flushes} writes", REBUILD)
        own.database, own.identity, own.flushes = self._open(), identity, found

    def _identity(self) -> tuple[int, int] | None:
        signals = _status(self._path.with_name("signals"))
        self._signals = self._signals or signals
        if signals and self._signals and signals.st_ino != self._signals.st_ino:
            raise ClickloomError(
                f"The state in {self._path.parents[1]} has been rebuilt or replaced since this "
                "process read its settings. Open it again, or restart the process."
            )
        found = _status(self._path / "IDENTITY")
        return (found.st_ino, found.st_mtime_ns) if found else None

    def _open(self) -> Rdict:
        # The folder takes only RocksDB's own diagnostics.
        with tempfile.TemporaryDirectory(prefix="clickloom-") as notes:
            return _open(self._path, AccessType.secondary(notes))
