"""The catalogue's texts, each under its own hash. An entry never changes, so it can be cached."""

from collections.abc import Callable

import numpy as np

from clickloom_featurestore.cells.disk import encode_keys

TEXTS = "texts"
_CACHE_CHARACTERS = 1 << 25
_ENTRY_OVERHEAD = 128


class TextCache:
    def __init__(self, fetch: Callable[[list[bytes]], list[bytes | None]]) -> None:
        self._fetch = fetch
        self._known: dict[int, str] = {0: ""}
        self._size = 0

    def __contains__(self, text_hash: int) -> bool:
        return text_hash in self._known

    def add(self, texts: dict[int, str]) -> None:
        self._size += sum(map(len, texts.values())) + _ENTRY_OVERHEAD * len(texts)
        if self._size > _CACHE_CHARACTERS:
            self._known, self._size = {0: ""}, 0
        self._known.update(texts)

    def get(self, hashes: list[int]) -> list[str]:
        """The texts; an empty one for a hash that is missing or not stored yet."""
        known = self._known
        try:
            return [known[each] for each in hashes]
        except KeyError:
            wanted = list(set(hashes).difference(known))
        values = self._fetch(encode_keys(np.array(wanted, np.uint64)))
        found = {each: value.decode() for each, value in zip(wanted, values, strict=True) if value}
        self.add(found)
        return [found.get(each) or known.get(each, "") for each in hashes]
