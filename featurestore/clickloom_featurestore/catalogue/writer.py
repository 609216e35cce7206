"""Keeping the catalogue, and completing impressions from it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from rocksdict import WriteBatch, WriteOptions

from clickloom_featurestore.catalogue.changes import values_as_of
from clickloom_featurestore.catalogue.entries import (
    AD_SALT,
    ENTRY,
    FILLED,
    FILLED_FROM_LATER,
    NEW,
    OUTDATED,
    REVISION,
    USER_SALT,
    observe,
    owner_keys,
)
from clickloom_featurestore.catalogue.texts import TEXTS, TextCache
from clickloom_featurestore.cells.redo import after_images
from clickloom_featurestore.cells.store import CellStore
from clickloom_featurestore.families import AD, AD_FIELDS, AD_PART, PROFILE_PART, USER
from clickloom_featurestore.keys import hash_column
from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.tables import CATALOGUE, CATALOGUE_SCHEMA, IMPRESSIONS
from clickloom_featurestore.rocks import open_writer
from clickloom_models.jit import Array

_FIELD_NAMES = pl.Series(AD_FIELDS)
_NO_CHANGES = pl.DataFrame(schema=CATALOGUE_SCHEMA)


class Resolved(NamedTuple):
    events: pl.DataFrame
    changes: pl.DataFrame
    redo: pl.DataFrame


def _changes(times_us: Array, ads: pl.Series, fields: Array, values: pl.Series) -> pl.DataFrame:
    columns = pl.Series(times_us), ads, _FIELD_NAMES[fields], values
    return pl.DataFrame(columns, CATALOGUE_SCHEMA, orient="col")


def _arrivals_us(shown_us: Array, log: Log) -> Array:
    """For each event, just after the newest impression so far. Replicas agree on it."""
    logged_us = max((each.max_us for each in log.manifest.table(IMPRESSIONS).segments), default=0)
    newest_us = np.maximum(np.maximum.accumulate(shown_us), logged_us)
    return newest_us + (newest_us > 0)


class CatalogueWriter:
    def __init__(self, folder: Path, store: CellStore) -> None:
        self.store = store
        self._database = open_writer(folder / TEXTS)
        self._texts = TextCache(self._database.get)  # type: ignore[arg-type]

    def close(self) -> None:
        self._database.flush()  # or every reader would replay the write-ahead log
        self._database.close()

    def resolve(self, events: pl.DataFrame, hashes: Array, log: Log) -> Resolved:
        """Take in ads and impressions in time order, and complete their ad fields and `hashes`."""
        times_us = events["time_us"].to_numpy(writable=True)
        ads, ad_of = np.unique(hashes[AD], return_inverse=True)
        users, user_of = np.unique(hashes[USER], return_inverse=True)
        profiles = hashes[PROFILE_PART].copy()  # profiles fill lookups, never impressions
        ad_rows, user_rows = self._reserve(
            (owner_keys(AD_SALT, ads), np.ones(len(AD_FIELDS), bool)),
            (owner_keys(USER_SALT, users), profiles.max(axis=1, initial=0) != 0),
        )
        cells, versions = self.store.table.cells.view(ENTRY), self.store.table.versions
        arrivals_us = _arrivals_us(times_us * (events["position"].to_numpy() > 0), log)
        outcomes, standing = observe(
            cells, versions, ad_rows, ad_of, times_us, arrivals_us, hashes[AD_PART]
        )
        observe(cells, versions, user_rows, user_of, times_us, times_us, profiles)
        changes = self._record_changes(events, hashes[AD_PART], outcomes, arrivals_us)
        if len(places := np.flatnonzero(outcomes & OUTDATED)):
            fields, rows = np.divmod(places, len(events))
            changes = self._restated(events["ad_id"][rows], standing[fields, rows]).vstack(changes)
        for index, name in enumerate(AD_FIELDS):
            if outcomes[index].max(initial=0) >= FILLED:
                values = hashes[AD_PART][index]
                column = self._filled(events[name], values, outcomes[index] >= FILLED)
                if len(earlier := np.flatnonzero(outcomes[index] == FILLED_FROM_LATER)):
                    asked = events.select("time_us", "ad_id", field=pl.lit(name))[earlier]
                    known = pl.concat([log.scan(CATALOGUE).drop("seq"), changes.lazy()])
                    then = values_as_of(known, asked)
                    column, values[earlier] = column.scatter(earlier, then), hash_column(then)
                events = events.with_columns(column)
        rows = np.concatenate([ad_rows.ravel(), user_rows.ravel()])
        rows = rows[rows >= 0]
        return Resolved(events, changes, after_images(self.store, rows[cells["value"][rows] != 0]))

    def _reserve(self, *groups: tuple[Array, Array]) -> list[Array]:
        """For each group of owners and wanted fields, the cells as [owner, field]."""
        keys = [owners[:, None] * wanted for owners, wanted in groups]
        slots = [np.tile(np.arange(each.shape[1], dtype=np.uint8), len(each)) for each in keys]
        rows = self.store.reserve(np.concatenate(keys, axis=None), np.concatenate(slots))
        parts = np.split(rows, np.cumsum([each.size for each in keys[:-1]]))
        return [part.reshape(each.shape) for part, each in zip(parts, keys, strict=True)]

    def _record_changes(
        self, events: pl.DataFrame, values: Array, outcomes: Array, arrivals_us: Array
    ) -> pl.DataFrame:
        """The new values as rows for the log, once their texts are safe on disk."""
        if not len(places := np.flatnonzero(outcomes & NEW)):
            return _NO_CHANGES
        fields, rows = np.divmod(places, len(events))
        new = pl.concat([events[name] for name in AD_FIELDS])[places]
        pairs = zip(values[fields, rows].tolist(), new.to_list(), strict=True)
        texts = {key: text for key, text in pairs if key not in self._texts}
        if texts:
            batch, durable = WriteBatch(raw_mode=True), WriteOptions()
            durable.sync = True
            for key, text in texts.items():
                batch.put(key.to_bytes(8, "big"), text.encode())
            self._database.write(batch, durable)
            self._texts.add(texts)
        is_revision = outcomes[fields, rows] & REVISION
        times_us = np.where(is_revision, arrivals_us[rows], events["time_us"].to_numpy()[rows])
        return _changes(times_us, events["ad_id"][rows], fields, new)

    def _restated(self, ads: pl.Series, entries: Array) -> pl.DataFrame:
        """The log lacks a value's later sightings, so a late change would seem to outlast it."""
        texts = pl.Series(self._texts.get(entries["value"].tolist()), dtype=pl.String)
        rows = _changes(entries["time_us"].copy(), ads, entries["slot"].astype(np.int64), texts)
        return rows.unique(maintain_order=True)

    def _filled(self, column: pl.Series, values: Array, missing: Array) -> pl.Series:
        distinct, each = np.unique(values * missing, return_inverse=True)
        texts = pl.Series(self._texts.get(distinct.tolist()), dtype=pl.String).gather(each)
        return texts.zip_with(pl.Series(missing), column).alias(column.name)
