"""The mapped file with the Bloom filter of a store's keys. It grows with them, up to a limit."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from clickloom_featurestore.cells.bloom import add_keys
from clickloom_featurestore.durable import replacing, reserve_space, sync
from clickloom_models.jit import Array

_KEYS_A_WORD = 4
_GROWTHS = (1, 2, 4, 8)  # from a sixteenth of the table's size to half of it


class KeyFilter:
    """`keys` are read only if the file is missing, or does not suit this table and their count."""

    def __init__(self, path: Path, table_bytes: int, count: int, keys: Iterable[Array]) -> None:
        self._path = path
        for abandoned in path.parent.glob(f".{path.name}.*.draft"):
            abandoned.unlink()
        self._sizes = [growth * max(table_bytes // 128, 128) for growth in _GROWTHS]
        found, wanted = path.stat().st_size // 8 if path.exists() else 0, self._size_for(count)
        if found in self._sizes and 2 * found >= wanted:
            self.words = self._map()
        else:
            with self._replaced(wanted) as words:
                for some in keys:
                    add_keys(words, some)

    def add(self, keys: Array, count: int) -> None:
        """Durably. `count` is about how many the store holds already."""
        if (wanted := self._size_for(count + len(keys))) > len(self.words):
            # A key's word rises with the key, so it falls among the copies of its old word.
            with self._replaced(wanted) as words:
                words.reshape(len(self.words), -1)[:] = self.words[:, None]
        add_keys(self.words, keys)
        sync(self._path)

    def _size_for(self, count: int) -> int:
        return next((size for size in self._sizes if count <= _KEYS_A_WORD * size), self._sizes[-1])

    def _map(self) -> Array:
        return np.asarray(np.memmap(self._path, np.uint64, "r+"))

    @contextmanager
    def _replaced(self, size: int) -> Iterator[Array]:
        with replacing(self._path) as draft, draft.open("w+b") as file:
            reserve_space(file.fileno(), 8 * size)
            yield np.asarray(np.memmap(file, np.uint64, "r+"))
        self.words = self._map()
