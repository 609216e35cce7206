"""The catalogue's texts, each under its own hash. A text never changes, so it can be cached."""

from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
from rocksdict import WriteBatch, WriteOptions

from clickloom_featurestore.catalogue.text_pool import TextPool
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
from clickloom_models.jit import Array

_CACHE_BYTES = 32 << 20


class TextStore:
    """The writer's side. `folder` is the catalogue's."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / TEXTS
        self._database = open_writer(self.path)
        self._cache = TextPool(self._fetch, _CACHE_BYTES)

    @property
    def position(self) -> dict[str, int]:
        with naming_damage(self.path):
            return position_of(self._database)

    def close(self) -> None:
        with naming_damage(self.path):
            self._database.flush()  # or every reader would replay the write-ahead log
            self._database.close()

    def put(self, values: pl.Series, stop: int) -> None:
        """Store these texts durably, and record that the log's changes before `stop` are stored."""
        hashes, firsts = np.unique(hash_column(values), return_index=True)
        is_new = self._cache.lacks(hashes)
        hashes, texts = hashes[is_new], values[firsts[is_new]].cast(pl.Binary).to_list()
        batch, durable = WriteBatch(raw_mode=True), WriteOptions()
        durable.sync = True
        batch.put(POSITION_KEY, msgspec.json.encode({CATALOGUE: stop}))
        for key, text in zip(encode_keys(hashes), texts, strict=True):
            batch.put(key, text)
        with naming_damage(self.path):
            self._database.write(batch, durable)
        self._cache.add(hashes, texts)

    def get(self, hashes: Array) -> pl.Series:
        """The texts; an empty one for the hash 0."""
        offsets, data = map(pa.py_buffer, self._cache.get(hashes))
        return pl.Series(pa.LargeStringArray.from_buffers(len(hashes), offsets, data))

    def _fetch(self, keys: list[bytes]) -> list[bytes | None]:
        with naming_damage(self.path):
            texts: list[bytes | None] = self._database.get(keys)  # type: ignore[arg-type, assignment]
        if not all(texts):
            raise DamageError(self.path, "it lacks a text of the catalogue", REBUILD)
        return texts
