"""Entries in RocksDB: a big-endian key, and as value its entries without their key, end to end."""

import os
import secrets
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

import msgspec
import numpy as np
from rocksdict import BottommostLevelCompaction, CompactOptions, IngestExternalFileOptions

from clickloom_featurestore.storage.hash_table import ANY_SLOT, ENTRY
from clickloom_featurestore.storage.key_filter import KeyFilter
from clickloom_featurestore.storage.rocks import (
    DATABASE,
    FLUSHES,
    POSITION_KEY,
    naming_damage,
    open_writer,
    position_of,
    require_end,
)
from clickloom_featurestore.storage.rocks_clone import clone_database
from clickloom_featurestore.storage.signals import FILTER
from clickloom_featurestore.storage.sorted_file import Chunk, Write, open_file, write_here
from clickloom_models.jit import Array, kernel

_VALUE_BYTES = ENTRY.itemsize - 8
_KEYS_AT_ONCE = 2048  # the interpreter's lock is held for this many
_KEYS_A_CHUNK = 1 << 14


def encode_keys(keys: Array) -> list[bytes]:
    return keys.astype(">u8").view("V8").tolist()


def decode_entries(keys: Array, values: list[bytes | None]) -> tuple[Array, Array]:
    """The entries of these keys in order, and how many each has."""
    found = [value or b"" for value in values]
    counts = np.fromiter(map(len, found), np.int64, len(found)) // _VALUE_BYTES
    stored = np.frombuffer(b"".join(found), np.uint64).reshape(-1, 3)
    words = np.empty((len(stored), 4), np.uint64)
    words[:, 0], words[:, 1:] = keys.repeat(counts), stored
    return np.frombuffer(words, ENTRY), counts


@kernel
def _list_keys(entries: Array, keys: Array, starts: Array) -> int:
    """The keys in rising order, where the entries of each start, and how many keys there are.

    A table's entries are nearly in key order already, so this sorts by insertion.
    """
    count = 0
    for at in range(len(entries)):
        if at == 0 or entries[at].key != entries[at - 1].key:
            place = count
            while place > 0 and keys[place - 1] > entries[at].key:
                keys[place], starts[place] = keys[place - 1], starts[place - 1]
                place -= 1
            keys[place], starts[place], count = entries[at].key, at, count + 1
    return count


@kernel
def _pack(words: Array, starts: Array, stored_keys: Array, sizes: Array, pairs: Array) -> int:
    """Fill a chunk, and count its words."""
    size = 0
    for index, start in enumerate(starts):
        pairs[size], at, size = stored_keys[index], np.int64(start), size + 1
        while at < len(words) and words[at, 0] == words[start, 0]:
            pairs[size], pairs[size + 1], pairs[size + 2] = words[at, 1], words[at, 2], words[at, 3]
            at, size = at + 1, size + 3
        sizes[index] = _VALUE_BYTES * (at - start)
    return size


def _chunks(entries: Array, keys: Array, starts: Array) -> Iterator[Chunk]:
    words = entries.view(np.uint64).reshape(-1, 4)
    pairs = np.empty(min(4 * len(entries), (1 + 3 * ANY_SLOT) * _KEYS_A_CHUNK), np.uint64)
    for first in range(0, len(keys), _KEYS_A_CHUNK):
        part = slice(first, first + _KEYS_A_CHUNK)
        stored_keys = keys[part].astype(">u8").view(np.uint64)
        sizes = np.empty(len(stored_keys), np.uint16)
        size = _pack(words, starts[part], stored_keys, sizes, pairs)
        yield sizes.tobytes(), pairs[:size].tobytes()


def clone_entries(source: Path, target: Path) -> None:
    """Of a store that no writer has open."""
    clone_database(source / DATABASE, target / DATABASE)
    with suppress(FileNotFoundError):  # then it is made again
        shutil.copyfile(source / FILTER, target / FILTER)


class Disk:
    """The writer's side of the store of record, with a filter of the keys that it may hold."""

    def __init__(self, folder: Path, table_bytes: int) -> None:
        self._folder, self.path = folder, folder / DATABASE
        self._database = open_writer(self.path)
        try:
            with naming_damage(self.path):
                self.position = position_of(self._database)
                self.is_empty = self._database.get(POSITION_KEY) is None
                keys = self._all_keys()
                self._filter = KeyFilter(folder / FILTER, table_bytes, self._key_count(), keys)
        except BaseException:
            self.close()
            raise
        self.flushes = self.position.pop(FLUSHES, 0)

    @property
    def filter(self) -> Array:
        return self._filter.words

    def save_filter(self) -> None:
        self._filter.save()

    def fetch(self, keys: Array) -> Array:
        with naming_damage(self.path):
            values = self._database.get(encode_keys(keys))  # type: ignore[arg-type]
        return decode_entries(keys, values)[0]  # type: ignore[arg-type]

    def write(
        self, entries: Array, position: dict[str, int], write: Write = write_here, files: int = 1
    ) -> None:
        """Replace these keys, which are nearly in order, and their log position in one step.

        They are written as this many files, side by side.
        """
        keys, starts = np.empty(len(entries), np.uint64), np.empty(len(entries), np.uint32)
        count = _list_keys(entries, keys, starts)
        keys, starts = keys[:count], starts[:count]
        self._filter.add(keys, self._key_count())  # it may hold too much, never too little
        text = msgspec.json.encode(position | {FLUSHES: self.flushes + 1})
        first = np.uint16(len(text)).tobytes(), POSITION_KEY + text
        ranges = zip(np.array_split(keys, files), np.array_split(starts, files), strict=True)
        head, *rest = (_chunks(entries, *each) for each in ranges)
        with self._ingesting(files) as paths, ThreadPoolExecutor(files, "flush") as threads:
            list(threads.map(write, paths, [chain([first], head), *rest]))
        self.position, self.is_empty, self.flushes = position, False, self.flushes + 1

    def scan(self, first: int, most: int) -> tuple[Array, Array]:
        """The entries of up to `most` keys from `first` on, in order, and how many each has."""
        last = first.to_bytes(8, "big")
        stored = islice(self._database.items(from_key=last), most)
        parts = [decode_entries(np.zeros(0, np.uint64), [])]
        while pairs := dict(islice(stored, _KEYS_AT_ONCE)):
            joined = b"".join(pairs)  # type: ignore[arg-type]
            parts.append(decode_entries(np.frombuffer(joined, ">u8"), list(pairs.values())))
            last = joined[-8:]
        with naming_damage(self.path):
            require_end(self._database, last)
        entries, counts = zip(*parts, strict=True)
        return np.concatenate(entries, dtype=ENTRY), np.concatenate(counts)

    def delete(self, keys: Array) -> None:
        """The keys must rise. Their bytes stay in the files until a compaction."""
        if len(keys):
            with self._ingesting(1) as (path,):
                file = open_file(path)
                for first in range(0, len(keys), _KEYS_AT_ONCE):
                    some = encode_keys(keys[first : first + _KEYS_AT_ONCE])
                    deque(map(file.__delitem__, some), maxlen=0)
                file.finish()

    def compact(self) -> None:
        """Rewrite every file, so that none holds a deleted or outdated value."""
        options = CompactOptions()
        options.set_bottommost_level_compaction(BottommostLevelCompaction.force())
        self._database.compact_range(None, None, options)
        self.close()  # its own MANIFEST names keys, and is written afresh on opening
        self._database = open_writer(self.path)

    def close(self) -> None:
        with naming_damage(self.path):  # which a compaction may have met
            self._database.close()

    @contextmanager
    def _ingesting(self, files: int) -> Iterator[list[Path]]:
        """Paths for new files. Their names are new too, as a killed writer's child may live on."""
        for abandoned in self._folder.glob("*.sst"):
            abandoned.unlink()
        yield (paths := [self._folder / f"flush-{secrets.token_hex(6)}.sst" for _ in range(files)])
        # RocksDB drops the file from the page cache, yet its keys are the likeliest to return.
        for path in paths:
            shutil.copyfile(path, os.devnull)
        options = IngestExternalFileOptions()
        options.set_move_files(True)
        with naming_damage(self.path):
            self._database.ingest_external_file(list(map(str, paths)), options)

    def _key_count(self) -> int:
        """A key counts once for each file that holds it."""
        return self._database.property_int_value("rocksdb.estimate-num-keys") or 0

    def _all_keys(self) -> Iterator[Array]:
        stored: Iterator[bytes] = self._database.keys()  # type: ignore[assignment]
        last = POSITION_KEY
        while chunk := b"".join(islice(stored, 1 << 20)):
            yield np.frombuffer(chunk, ">u8").astype(np.uint64)
            last = chunk[-8:]
        del stored
        require_end(self._database, last)
