"""The catalogue as of now, read from any process."""

import os
from pathlib import Path

import numpy as np

from clickloom_featurestore.catalogue.entries import AD_SALT, ENTRY, USER_SALT, fill
from clickloom_featurestore.catalogue.text_pool import TextPool
from clickloom_featurestore.catalogue.texts import TEXTS
from clickloom_featurestore.cells.reader import CellReader
from clickloom_featurestore.families import AD, AD_FIELDS, AD_PART, PROFILE_PART, USER
from clickloom_featurestore.rocks import Secondary
from clickloom_models.hashing import combine
from clickloom_models.jit import Array, kernel
from clickloom_models.strings import Strings


@kernel
def _ad_and_user_keys(hashes: Array) -> Array:
    rows = hashes.shape[1]
    keys = np.empty(2 * rows, np.uint64)
    for row in range(rows):
        keys[row] = combine(AD_SALT, hashes[AD, row])
        keys[rows + row] = combine(USER_SALT, hashes[USER, row])
    return keys


class CatalogueReader:
    def __init__(self, folder: Path, shared: Path) -> None:
        self._cells = CellReader(folder, shared)
        self._database = Secondary(folder / TEXTS)
        self._last_miss = object()
        self._pools: dict[int, TextPool] = {}

    def texts(self, hashes: Array) -> Strings:
        process = os.getpid()  # a forked child makes its own pool: its parent's may be locked
        pool = self._pools.get(process) or self._pools.setdefault(process, TextPool(self._fetch))
        return pool.get(hashes)

    def _fetch(self, keys: list[bytes]) -> list[bytes | None]:
        """Texts are written with no signal to readers, so a miss catches up and asks again."""
        texts = self._database.get(keys, self._last_miss)
        if None in texts:
            self._last_miss = latest = object()
            texts = self._database.get(keys, latest)
        return texts

    def complete(self, hashes: Array) -> None:
        """Fill in the ad's fields and the user's profile, where `hashes[field, row]` lacks them."""
        keys = _ad_and_user_keys(hashes)
        width = max(len(AD_FIELDS), len(hashes) - PROFILE_PART.start)
        entries, counts = self._cells.read(keys, width, ENTRY)
        fill(entries, counts, 0, hashes[AD_PART])
        fill(entries, counts, hashes.shape[1], hashes[PROFILE_PART])
