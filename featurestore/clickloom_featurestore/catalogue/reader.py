"""The catalogue as of now, read from any process."""

from pathlib import Path

import numpy as np

from clickloom_featurestore.catalogue.entries import AD_SALT, ENTRY, USER_SALT, fill
from clickloom_featurestore.catalogue.texts import TEXTS, TextCache
from clickloom_featurestore.cells.reader import CellReader
from clickloom_featurestore.families import AD, AD_FIELDS, AD_PART, PROFILE_PART, USER
from clickloom_featurestore.rocks import Secondary
from clickloom_models.hashing import combine
from clickloom_models.jit import Array, kernel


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
        database = Secondary(folder / TEXTS)
        # Texts are written with no signal to readers, so each miss catches up.
        self.texts = TextCache(lambda keys: database.get(keys, change=object()))

    def complete(self, hashes: Array) -> None:
        """Fill in the ad's fields and the user's profile, where `hashes[field, row]` lacks them."""
        keys = _ad_and_user_keys(hashes)
        width = max(len(AD_FIELDS), len(hashes) - PROFILE_PART.start)
        entries, counts = self._cells.read(keys, width, ENTRY)
        fill(entries, counts, 0, hashes[AD_PART])
        fill(entries, counts, hashes.shape[1], hashes[PROFILE_PART])
