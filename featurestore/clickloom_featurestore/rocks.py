"""Opening RocksDB, as its one writer or as a reader in another process."""

import os
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

from rocksdict import (
    AccessType,
    BlockBasedOptions,
    DBCompactionStyle,
    DBCompressionType,
    Options,
    Rdict,
)

from clickloom_models.errors import ClickloomError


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


def _open(path: Path, access: AccessType) -> Rdict:
    # Unless its family is named, a database that exists is opened without its Bloom filters.
    families = {"default": rocks_options()}
    return Rdict(str(path), rocks_options(), families, access)


def open_writer(path: Path) -> Rdict:
    return _open(path, AccessType.read_write())


@dataclass
class _Following:
    lock: threading.Lock = field(default_factory=threading.Lock)
    database: Rdict | None = None
    change: object = None
    identity: tuple[int, int] | None = None


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


class Secondary:
    """A read-only follower, opened on first use in each process. Safe across threads and forks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._signals = _status(path.with_name("signals"))  # a new shape gets a new file
        # A parent's instance is neither used nor closed in a child, which lacks its threads.
        self._by_process: dict[int, _Following] = {}

    def get(self, keys: list[bytes], change: object) -> list[bytes | None]:
        """Values that are no older than the writer's latest change; `change` identifies that."""
        own = self._by_process.setdefault(os.getpid(), _Following())
        with own.lock:
            if own.database is None or change != own.change:
                identity = self._identity()
                if own.database is None or identity != own.identity:  # as after `forget`
                    own.database, own.identity = self._open(), identity
                else:
                    own.database.try_catch_up_with_primary()
            own.change = change
            return own.database.get(keys)  # type: ignore[arg-type, return-value]

    def _identity(self) -> tuple[int, int] | None:
        signals = _status(self._path.with_name("signals"))
        self._signals = self._signals or signals
        if signals and self._signals and signals.st_ino != self._signals.st_ino:
            raise ClickloomError(
                f"The state in {self._path.parents[1]} has been rebuilt or replaced since this "
                "process read its settings. Restart it."
            )
        found = _status(self._path / "IDENTITY")
        return (found.st_ino, found.st_mtime_ns) if found else None

    def _open(self) -> Rdict:
        # The folder takes only RocksDB's own diagnostics.
        with tempfile.TemporaryDirectory(prefix="clickloom-") as notes:
            return _open(self._path, AccessType.secondary(notes))
