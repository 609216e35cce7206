"""After-images of changed entries, for stores that change before the commit that records it."""

import numpy as np
import polars as pl

from clickloom_featurestore.log.manifest import require_replayable
from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.tables import REDO_SCHEMA
from clickloom_featurestore.storage.store import EntryStore
from clickloom_models.jit import Array

_VALUES = ("first", "second", "tag", "spare")


def images_of(entries: Array) -> pl.DataFrame:
    return pl.DataFrame({name: np.ascontiguousarray(entries[name]) for name in REDO_SCHEMA})


def apply_images(store: EntryStore, images: pl.DataFrame) -> None:
    keys, slots = (images[name].to_numpy(writable=True) for name in ("key", "slot"))
    rows = store.reserve(keys, slots)
    for name in _VALUES:  # an entry's later image is assigned later, and wins
        store.table.entries[name][rows] = images[name].to_numpy()


def redo(store: EntryStore, log: Log, table: str) -> None:
    """Bring the store from its last flush to the end of the log. Its table is not published yet."""
    require_replayable(store.disk.path, store.position, log.manifest, table)
    for images in log.batches(table, store.position.get(table, 0), len(store.table.entries) // 32):
        apply_images(store, images)
        store.advance({table: images["seq"][-1] + 1})
