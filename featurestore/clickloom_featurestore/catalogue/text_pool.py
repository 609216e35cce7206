"""The cache of the catalogue's texts. It holds bytes, so that a lookup makes no Python strings."""

import threading
from collections.abc import Callable

import numpy as np

from clickloom_featurestore.storage.disk import encode_keys
from clickloom_featurestore.storage.read_cache import EXTENT, find_extent, place_extents
from clickloom_models.jit import Array, kernel
from clickloom_models.strings import Strings

_BYTES = 16 << 20
_BYTES_PER_EXTENT = 64


@kernel
def _locate(extents: Array, generation: int, keys: Array, starts: Array, offsets: Array) -> int:
    """A text that is not cached gets a start of -1 and no bytes. Returns how many those are."""
    offsets[0] = unknown = 0
    for index in range(len(keys)):
        extent = extents[find_extent(extents, generation, keys[index])]
        known = extent.generation == generation
        starts[index] = extent.start if known or keys[index] == 0 else -1
        offsets[index + 1] = offsets[index] + (extent.count if known else 0)
        unknown += starts[index] < 0
    return unknown


@kernel
def _copy(pool: Array, starts: Array, offsets: Array) -> Array:
    data = np.empty(offsets[-1], np.uint8)
    for index in range(len(starts)):
        source, target = pool[max(starts[index], 0) :], data[offsets[index] : offsets[index + 1]]
        for at in range(len(target)):
            target[at] = source[at]
    return data


class TextPool:
    """For the threads of one process. It is emptied when it is full."""

    def __init__(
        self, fetch: Callable[[list[bytes]], list[bytes | None]], size: int = _BYTES
    ) -> None:
        self._fetch, self._lock = fetch, threading.Lock()
        self._extents = np.zeros(size // _BYTES_PER_EXTENT, EXTENT)
        self._pool = np.empty(size, np.uint8)
        self._generation, self._keys, self._used = 1, 0, 0

    def get(self, hashes: Array) -> Strings:
        """The texts; an empty one for a hash that `fetch` has none for."""
        starts, offsets = np.empty(len(hashes), np.int64), np.empty(len(hashes) + 1, np.int64)
        with self._lock:
            if _locate(self._extents, self._generation, hashes, starts, offsets):
                keys = np.unique(hashes[starts < 0])
                if not self._add(keys, [text or b"" for text in self._fetch(encode_keys(keys))]):
                    texts = iter(self._fetch(encode_keys(hashes[hashes != 0])))
                    return Strings.of(
                        (next(texts) or b"").decode() if key else "" for key in hashes
                    )
                _locate(self._extents, self._generation, hashes, starts, offsets)
            data = _copy(self._pool, starts, offsets)
        offsets.flags.writeable = data.flags.writeable = False
        return Strings(offsets, data)

    def lacks(self, hashes: Array) -> Array:
        """A mask of the hashes whose texts are not cached."""
        starts, offsets = np.empty(len(hashes), np.int64), np.empty(len(hashes) + 1, np.int64)
        with self._lock:
            _locate(self._extents, self._generation, hashes, starts, offsets)
        return starts < 0

    def add(self, hashes: Array, texts: list[bytes]) -> None:
        with self._lock:
            self._add(hashes, texts)

    def _add(self, keys: Array, texts: list[bytes]) -> bool:
        """False if there was no room. The cache is then emptied."""
        data, sizes = b"".join(texts), np.fromiter(map(len, texts), np.int64)
        first, self._used, self._keys = self._used, self._used + len(data), self._keys + len(keys)
        if self._used > len(self._pool) or self._keys > len(self._extents) * 3 // 4:
            self._generation, self._keys, self._used = self._generation + 1, 0, 0
            return False
        self._pool[first : self._used] = np.frombuffer(data, np.uint8)
        place_extents(self._extents, self._generation, first, keys[sizes > 0], sizes[sizes > 0])
        return True
