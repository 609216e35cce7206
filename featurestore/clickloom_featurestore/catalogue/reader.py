"""The catalogue as of now, read from any process."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from clickloom_featurestore.catalogue.entries import AD_SALT, FIELD_ENTRY, USER_SALT, fill
from clickloom_featurestore.catalogue.text_pool import TextPool
from clickloom_featurestore.settings.families import AD, AD_FIELDS, AD_PART, PROFILE_PART, USER
from clickloom_featurestore.storage.reader import EntryReader
from clickloom_featurestore.storage.rocks import TEXTS, Secondary, open_read_only
from clickloom_featurestore.storage.signals import UnrecoveredError
from clickloom_models.hashing import combine
from clickloom_models.jit import Array, kernel
from clickloom_models.strings import Strings

_PATIENCE_SECONDS = 2.0


@kernel
def _ad_and_user_keys(hashes: Array) -> Array:
    rows = hashes.shape[1]
    keys = np.empty(2 * rows, np.uint64)
    for row in range(rows):
        keys[row] = combine(AD_SALT, hashes[AD, row])
        keys[rows + row] = combine(USER_SALT, hashes[USER, row])
    return keys


class CatalogueReader:
    def __init__(
        self, folder: Path, shared: Path, log_end: Callable[[], Mapping[str, int]]
    ) -> None:
        self._entries, self._path = EntryReader(folder, shared, log_end), folder / TEXTS
        self._database = Secondary(self._path)
        self._last_miss = object()
        self._pools: dict[int, TextPool] = {}

    def texts(self, hashes: Array) -> Strings:
        process = os.getpid()  # a forked child makes its own pool: its parent's may be locked
        pool = self._pools.get(process) or self._pools.setdefault(process, TextPool(self._fetch))
        return pool.get(hashes)

    def _fetch(self, keys: list[bytes]) -> list[bytes | None]:
        """The writer stores a text just after the entry that names it, so a miss is retried."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        texts, pause_s = self._database.get(keys, self._last_miss), 0.0
        while None in texts:
            if time.monotonic() > deadline:
                open_read_only(self._path)  # raises if a file is damaged
                raise UnrecoveredError(self._path)
            time.sleep(pause_s)
            self._last_miss, pause_s = object(), 0.002
            texts = self._database.get(keys, self._last_miss)
        return texts

    def complete(self, hashes: Array) -> None:
        """Fill in the ad's fields and the user's profile, where `hashes[field, row]` lacks them."""
        keys = _ad_and_user_keys(hashes)
        width = max(len(AD_FIELDS), len(hashes) - PROFILE_PART.start)
        entries, counts = self._entries.read(keys, width, FIELD_ENTRY)
        fill(entries, counts, 0, hashes[AD_PART])
        fill(entries, counts, hashes.shape[1], hashes[PROFILE_PART])
