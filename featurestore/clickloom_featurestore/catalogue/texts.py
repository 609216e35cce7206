"""The catalogue's texts, each under its own hash. An entry never changes, so it can be cached."""

from pathlib import Path

import msgspec
import numpy as np
import polars as pl
from rocksdict import WriteBatch, WriteOptions

from clickloom_featurestore.log.manifest import CATALOGUE
from clickloom_featurestore.storage.damage import REBUILD, DamageError
from clickloom_featurestore.storage.disk import encode_keys
from clickloom_featurestore.storage.keys import hash_column
from clickloom_featurestore.storage.rocks import (
    POSITION_KEY,
    TEXTS,
    naming_damage,
    open_writer,
    position_of,
)

_CACHE_CHARACTERS = 1 << 25
_ENTRY_OVERHEAD = 128


class TextStore:
    """The writer's side. `folder` is the catalogue's."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / TEXTS
        self._database = open_writer(self.path)
        self._known: dict[int, str] = {0: ""}
        self._size = 0

    @property
    def position(self) -> dict[str, int]:
        with naming_damage(self.path):
            return position_of(self._database)

    def close(self) -> None:
        with naming_damage(self.path):
            self._database.flush()  # or every reader would replay the write-ahead log
            self._database.close()

    def put(self, values: pl.Series, stop: int) -> None:
        """Durably. With these, it has the text of each of the log's changes before row `stop`."""
        pairs = zip(hash_column(values).tolist(), values.to_list(), strict=True)
        texts = {key: text for key, text in pairs if key not in self._known}
        batch, durable = WriteBatch(raw_mode=True), WriteOptions()
        durable.sync = True
        batch.put(POSITION_KEY, msgspec.json.encode({CATALOGUE: stop}))
        for key, text in texts.items():
            batch.put(key.to_bytes(8, "big"), text.encode())
        with naming_damage(self.path):
            self._database.write(batch, durable)
        self._remember(texts)

    def get(self, hashes: list[int]) -> list[str]:
        """The texts; an empty one for the hash 0."""
        known = self._known
        try:
            return [known[each] for each in hashes]
        except KeyError:
            wanted = list(set(hashes).difference(known))
        with naming_damage(self.path):
            keys = encode_keys(np.array(wanted, np.uint64))
            values: list[bytes] = self._database.get(keys)  # type: ignore[arg-type, assignment]
        if not all(values):
            raise DamageError(self.path, "it lacks a text of the catalogue", REBUILD)
        found = dict(zip(wanted, map(bytes.decode, values), strict=True))
        self._remember(found)
        return [found.get(each) or known[each] for each in hashes]

    def _remember(self, texts: dict[int, str]) -> None:
        self._size += sum(map(len, texts.values())) + _ENTRY_OVERHEAD * len(texts)
        if self._size > _CACHE_CHARACTERS:
            self._known, self._size = {0: ""}, 0
        self._known.update(texts)
