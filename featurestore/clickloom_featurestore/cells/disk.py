"""Cells in RocksDB: a big-endian key, and as value its cells without their key, end to end."""

import os
import shutil
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from rocksdict import (
    BottommostLevelCompaction,
    CompactOptions,
    IngestExternalFileOptions,
    Rdict,
    SstFileWriter,
)

from clickloom_featurestore.cells.bloom import add_keys
from clickloom_featurestore.cells.table import CELL
from clickloom_featurestore.durable import replacing, reserve_space
from clickloom_featurestore.rocks import open_writer, rocks_options
from clickloom_featurestore.rocks_clone import clone_database
from clickloom_models.jit import Array

DATABASE, FILTER = "rocksdb", "filter"
_DRAFT = "fold.sst"
_POSITION_KEY = bytes(8)  # no cell has key 0
_VALUE_BYTES = CELL.itemsize - 8
_KEYS_AT_ONCE = 2048  # the interpreter's lock is held for this many


def encode_keys(keys: Array) -> list[bytes]:
    return keys.astype(">u8").view("V8").tolist()


def decode_cells(keys: Array, values: list[bytes | None]) -> tuple[Array, Array]:
    """The cells of these keys in order, and how many each has."""
    counts = np.array([len(value) // _VALUE_BYTES if value else 0 for value in values], np.int64)
    words = np.empty((counts.sum(), 4), np.uint64)
    words[:, 0] = np.repeat(keys, counts)
    words[:, 1:] = np.frombuffer(b"".join(filter(None, values)), np.uint64).reshape(-1, 3)
    return words.view(CELL).ravel(), counts


def _pairs(cells: Array) -> Iterator[tuple[Array, list[bytes]]]:
    """Keys in rising order with their values, a few thousand at a time."""
    words = cells.view(np.uint64).reshape(-1, 4)
    # A table's cells are nearly in key order already, which a stable sort makes use of.
    order = np.argsort(words[:, 0], kind="stable")
    keys = words[:, 0][order]
    starts = np.flatnonzero(np.concatenate(([True], keys[1:] != keys[:-1], [True])))
    for first in range(0, len(starts) - 1, _KEYS_AT_ONCE):
        bounds = starts[first : first + _KEYS_AT_ONCE + 1]
        body = np.ascontiguousarray(words.take(order[bounds[0] : bounds[-1]], axis=0)[:, 1:])
        buffers = [None, pa.py_buffer((bounds - bounds[0]) * _VALUE_BYTES), pa.py_buffer(body)]
        values = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
        yield keys[bounds[:-1]], values.to_numpy(zero_copy_only=False).tolist()


def _read_into_page_cache(path: Path) -> None:
    """RocksDB drops a file from the cache on writing it, and its keys are the likeliest to return."""
    with path.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
        shutil.copyfileobj(file, nowhere)


def stored_position(database: Rdict) -> dict[str, int]:
    return msgspec.json.decode(database.get(_POSITION_KEY) or b"{}")


def clone_cells(source: Path, target: Path) -> None:
    """Of a store that no writer has open."""
    clone_database(source / DATABASE, target / DATABASE)
    shutil.copyfile(source / FILTER, target / FILTER)


class Disk:
    """The writer's side of the store of record, with a filter of the keys that it may hold."""

    def __init__(self, folder: Path, filter_bytes: int) -> None:
        self._folder = folder
        self._database = open_writer(folder / DATABASE)
        self.position = stored_position(self._database)
        self.is_empty = self._database.get(_POSITION_KEY) is None
        path, words = folder / FILTER, filter_bytes // 8
        if self.is_empty or not path.exists() or path.stat().st_size != 8 * words:
            self._build_filter(path, words)
        self._mapped = np.memmap(path, np.uint64, "r+")
        self.filter = np.asarray(self._mapped)

    @staticmethod
    def filter_bytes(table_bytes: int) -> int:
        return max(table_bytes // 16, 1024)

    def fetch(self, keys: Array) -> Array:
        values = self._database.get(encode_keys(keys))  # type: ignore[arg-type]
        return decode_cells(keys, values)[0]  # type: ignore[arg-type]

    def write(self, cells: Array, position: dict[str, int]) -> None:
        """Replace these keys, and record the log position they reflect, in one atomic step."""
        file = self._begin_file()
        file[_POSITION_KEY] = msgspec.json.encode(position)
        for keys, values in _pairs(cells) if len(cells) else ():
            add_keys(self.filter, keys)
            deque(map(file.__setitem__, encode_keys(keys), values), maxlen=0)
        self._mapped.flush()  # the filter may hold too much, never too little
        self._ingest(file)
        self.position, self.is_empty = position, False

    def scan(self, first: int, most: int) -> tuple[Array, Array]:
        """The cells of up to `most` keys from `first` on, in order, and how many each has."""
        stored = islice(self._database.items(from_key=first.to_bytes(8, "big")), most)
        parts = [decode_cells(np.zeros(0, np.uint64), [])]
        while pairs := dict(islice(stored, _KEYS_AT_ONCE)):
            keys = np.frombuffer(b"".join(pairs), ">u8")  # type: ignore[arg-type]
            parts.append(decode_cells(keys, list(pairs.values())))
        cells, counts = zip(*parts, strict=True)
        return np.concatenate(cells, dtype=CELL), np.concatenate(counts)

    def delete(self, keys: Array) -> None:
        """The keys must rise. Their bytes stay in the files until a compaction."""
        if len(keys):
            file = self._begin_file()
            for first in range(0, len(keys), _KEYS_AT_ONCE):
                deque(map(file.__delitem__, encode_keys(keys[first : first + _KEYS_AT_ONCE])), 0)
            self._ingest(file)

    def compact(self) -> None:
        """Rewrite every file, so that none holds a deleted or outdated value."""
        options = CompactOptions()
        options.set_bottommost_level_compaction(BottommostLevelCompaction.force())
        self._database.compact_range(None, None, options)
        self._database.close()  # its own MANIFEST names keys, and is written afresh on opening
        self._database = open_writer(self._folder / DATABASE)

    def close(self) -> None:
        self._database.close()

    def _begin_file(self) -> SstFileWriter:
        path = self._folder / _DRAFT
        path.unlink(missing_ok=True)  # one left by a crash may be linked into the database
        file = SstFileWriter(rocks_options())
        file.open(str(path))
        return file

    def _ingest(self, file: SstFileWriter) -> None:
        file.finish()
        _read_into_page_cache(self._folder / _DRAFT)
        options = IngestExternalFileOptions()
        options.set_move_files(True)
        self._database.ingest_external_file([str(self._folder / _DRAFT)], options)

    def _build_filter(self, path: Path, words: int) -> None:
        with replacing(path) as draft, draft.open("w+b") as file:
            reserve_space(file.fileno(), 8 * words)
            mapped = np.memmap(file, np.uint64, "r+")
            stored: Iterator[bytes] = self._database.keys()  # type: ignore[assignment]
            while chunk := b"".join(islice(stored, 1 << 20)):
                add_keys(np.asarray(mapped), np.frombuffer(chunk, ">u8").astype(np.uint64))
            mapped.flush()
