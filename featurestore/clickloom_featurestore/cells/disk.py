"""Cells in RocksDB: a big-endian key, and as value its cells without their key, end to end."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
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
from clickloom_featurestore.cells.table import ANY_SLOT, CELL
from clickloom_featurestore.durable import replacing, reserve_space
from clickloom_featurestore.rocks import open_writer, rocks_options
from clickloom_featurestore.rocks_clone import clone_database
from clickloom_models.jit import Array, kernel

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


@kernel
def _list_keys(cells: Array, keys: Array, starts: Array) -> int:
    """The keys in rising order, where the cells of each start, and how many keys there are.

    A table's cells are nearly in key order already, so this sorts by insertion.
    """
    count = 0
    for at in range(len(cells)):
        if at == 0 or cells[at].key != cells[at - 1].key:
            place = count
            while place > 0 and keys[place - 1] > cells[at].key:
                keys[place], starts[place] = keys[place - 1], starts[place - 1]
                place -= 1
            keys[place], starts[place], count = cells[at].key, at, count + 1
    return count


@kernel
def _pack(words: Array, starts: Array, body: Array, ends: Array) -> None:
    size = 0
    for index, start in enumerate(starts):
        at = np.int64(start)
        while at < len(words) and words[at, 0] == words[start, 0]:
            body[size], body[size + 1], body[size + 2] = words[at, 1], words[at, 2], words[at, 3]
            at, size = at + 1, size + 3
        ends[index] = 8 * size


def _pairs(cells: Array) -> Iterator[tuple[Array, list[bytes]]]:
    """Keys in rising order with their values, a few thousand at a time."""
    keys, starts = np.empty(len(cells), np.uint64), np.empty(len(cells), np.uint32)
    count, words = _list_keys(cells, keys, starts), cells.view(np.uint64).reshape(-1, 4)
    body, bounds = (
        np.empty(3 * ANY_SLOT * _KEYS_AT_ONCE, np.uint64),
        np.zeros(_KEYS_AT_ONCE + 1, np.int64),
    )
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(body)]
    for first in range(0, count, _KEYS_AT_ONCE):
        part = slice(first, min(first + _KEYS_AT_ONCE, count))
        _pack(words, starts[part], body, bounds[1:])
        values = pa.Array.from_buffers(pa.large_binary(), part.stop - first, buffers)
        yield keys[part], values.to_numpy(zero_copy_only=False).tolist()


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

    def write(
        self, cells: Array, position: dict[str, int], rest: Callable[[], object] = lambda: None
    ) -> None:
        """Replace these keys, which are nearly in order, and their log position in one step."""
        file = self._begin_file()
        file[_POSITION_KEY] = msgspec.json.encode(position)
        for keys, values in _pairs(cells):
            add_keys(self.filter, keys)
            deque(map(file.__setitem__, encode_keys(keys), values), maxlen=0)
            rest()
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
        # RocksDB drops the file from the page cache, yet its keys are the likeliest to return.
        shutil.copyfile(self._folder / _DRAFT, os.devnull)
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
