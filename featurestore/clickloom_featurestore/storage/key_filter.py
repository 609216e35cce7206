"""The Bloom filter of a store's keys, and its file. It grows with them, up to a limit.

The file is replaced whole, and ends with its checksum. One that fails the checksum costs only time:
a writer makes it again from the keys, and a reader asks RocksDB for every key.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from clickloom_featurestore.storage.atomic_files import replacing
from clickloom_featurestore.storage.bloom import add_keys
from clickloom_featurestore.storage.checksums import TRAILER_BYTES, map_checked, trailer_of
from clickloom_featurestore.storage.damage import DamageError
from clickloom_models.jit import Array

_KEYS_A_WORD = 4
_GROWTHS = (1, 2, 4, 8)  # from a sixteenth of the table's size to half of it


def read_filter(path: Path) -> Array | None:
    with suppress(FileNotFoundError, DamageError):
        return np.frombuffer(map_checked(path)[:-TRAILER_BYTES], np.uint64)
    return None


class KeyFilter:
    """`keys` are read only if the file is unsound, or does not suit this table and their count."""

    def __init__(self, path: Path, table_bytes: int, count: int, keys: Iterable[Array]) -> None:
        self._path = path
        for abandoned in path.parent.glob(f".{path.name}.*.draft"):
            abandoned.unlink()
        self._sizes = [growth * max(table_bytes // 128, 128) for growth in _GROWTHS]
        stored, wanted = read_filter(path), self._size_for(count)
        if stored is not None and len(stored) in self._sizes and 2 * len(stored) >= wanted:
            self.words = stored.copy()
        else:
            self.words = np.zeros(wanted, np.uint64)
            for some in keys:
                add_keys(self.words, some)
            self.save()

    def add(self, keys: Array, count: int) -> None:
        """Durably. `count` is about how many the store holds already."""
        if (wanted := self._size_for(count + len(keys))) > len(self.words):
            # A key's word rises with the key, so it falls among the copies of its old word.
            self.words = np.repeat(self.words, wanted // len(self.words))
        add_keys(self.words, keys)
        self.save()

    def _size_for(self, count: int) -> int:
        return next((size for size in self._sizes if count <= _KEYS_A_WORD * size), self._sizes[-1])

    def save(self) -> None:
        with replacing(self._path) as draft, draft.open("wb") as file:
            file.write(self.words.data)
            file.write(trailer_of(self.words.data))
