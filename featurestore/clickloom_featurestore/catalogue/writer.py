"""Keeping the catalogue, and completing impressions from it."""

from typing import NamedTuple

import numpy as np
import polars as pl

from clickloom_featurestore.catalogue.changes import values_as_of
from clickloom_featurestore.catalogue.entries import (
    AD_SALT,
    FIELD_ENTRY,
    FILLED,
    FILLED_FROM_LATER,
    NEW,
    OUTDATED,
    REVISION,
    USER_SALT,
    observe,
    owner_keys,
)
from clickloom_featurestore.catalogue.texts import TextStore
from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.redo import after_images
from clickloom_featurestore.log.tables import CATALOGUE, CATALOGUE_SCHEMA
from clickloom_featurestore.settings.families import AD, AD_FIELDS, AD_PART, PROFILE_PART, USER
from clickloom_featurestore.storage.keys import hash_column
from clickloom_featurestore.storage.store import EntryStore
from clickloom_models.jit import Array

_FIELD_NAMES = pl.Series(AD_FIELDS)
_NO_CHANGES = pl.DataFrame(schema=CATALOGUE_SCHEMA)


class Resolved(NamedTuple):
    events: pl.DataFrame
    changes: pl.DataFrame
    redo: pl.DataFrame


def _changes(
    times_us: Array, ads: pl.Series, fields: Array, values: pl.Series, undated: Array
) -> pl.DataFrame:
    columns = pl.Series(times_us), ads, _FIELD_NAMES[fields], values, pl.Series(undated)
    return pl.DataFrame(columns, CATALOGUE_SCHEMA, orient="col")


def _new_values(
    events: pl.DataFrame, outcomes: Array, times_us: Array, arrivals_us: Array
) -> pl.DataFrame:
    if not len(places := np.flatnonzero(outcomes & NEW)):
        return _NO_CHANGES
    fields, rows = np.divmod(places, len(events))
    values = pl.concat([events[name] for name in AD_FIELDS])[places]
    undated = outcomes[fields, rows] & REVISION > 0
    since_us = np.where(undated, arrivals_us[rows], times_us[rows])
    return _changes(since_us, events["ad_id"][rows], fields, values, undated)


class CatalogueWriter:
    def __init__(self, store: EntryStore, texts: TextStore) -> None:
        self.store, self._texts = store, texts

    def resolve(
        self, events: pl.DataFrame, hashes: Array, log: Log, before_us: int, after_us: int
    ) -> Resolved:
        """Take in ads and impressions in time order, and complete their ad fields and `hashes`.

        The times are the newest impression's before and after these events, outliers aside.
        """
        stamps_us, is_shown = events["time_us"].to_numpy(), events["position"].to_numpy() > 0
        # An undated change holds from just after the newest impression so far. So does a
        # timestamp outlier's, or no later change could replace it.
        is_outlier = is_shown & (stamps_us > after_us)
        newest_us = np.maximum.accumulate(stamps_us * (is_shown & ~is_outlier))
        newest_us = np.maximum(newest_us, min(before_us, after_us))
        arrivals_us = newest_us + (newest_us > 0)
        times_us = np.where(is_outlier, newest_us + 1, stamps_us)
        ads, ad_of = np.unique(hashes[AD], return_inverse=True)
        users, user_of = np.unique(hashes[USER], return_inverse=True)
        profiles = hashes[PROFILE_PART].copy()  # profiles fill lookups, never impressions
        ad_rows, user_rows = self._reserve(
            (owner_keys(AD_SALT, ads), np.ones(len(AD_FIELDS), bool)),
            (owner_keys(USER_SALT, users), profiles.max(axis=1, initial=0) != 0),
        )
        entries, versions = self.store.table.entries.view(FIELD_ENTRY), self.store.table.versions
        outcomes, standing = observe(
            entries, versions, ad_rows, ad_of, times_us, arrivals_us, hashes[AD_PART]
        )
        observe(entries, versions, user_rows, user_of, times_us, times_us, profiles)
        changes = _new_values(events, outcomes, times_us, arrivals_us)
        if len(changes):
            logged = log.manifest.table(CATALOGUE).stop
            self._texts.put(changes["value"], logged + len(changes))
        if len(places := np.flatnonzero(outcomes & OUTDATED)):
            fields, rows = np.divmod(places, len(events))
            changes = self._restated(events["ad_id"][rows], standing[fields, rows]).vstack(changes)
            self._texts.put(changes["value"].clear(), logged + len(changes))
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
        return Resolved(
            events, changes, after_images(self.store, rows[entries["value"][rows] != 0])
        )

    def replay(self, changes: pl.DataFrame) -> None:
        """Take in rows of the log's table of changes."""
        ads, ad_of = np.unique(hash_column(changes["ad_id"]), return_inverse=True)
        (rows,) = self._reserve((owner_keys(AD_SALT, ads), np.ones(len(AD_FIELDS), bool)))
        is_field = changes["field"].to_numpy() == _FIELD_NAMES.to_numpy()[:, None]
        values = is_field * hash_column(changes["value"])
        arrivals_us = changes["time_us"].to_numpy(writable=True)
        times_us = arrivals_us * ~changes["undated"].fill_null(False).to_numpy()
        entries, versions = self.store.table.entries.view(FIELD_ENTRY), self.store.table.versions
        observe(entries, versions, rows, ad_of, times_us, arrivals_us, values)
        self._texts.put(changes["value"], changes["seq"][-1] + 1)

    def _reserve(self, *groups: tuple[Array, Array]) -> list[Array]:
        """For each group of owners and wanted fields, the entries as [owner, field]."""
        keys = [owners[:, None] * wanted for owners, wanted in groups]
        slots = [np.tile(np.arange(each.shape[1], dtype=np.uint8), len(each)) for each in keys]
        rows = self.store.reserve(np.concatenate(keys, axis=None), np.concatenate(slots))
        parts = np.split(rows, np.cumsum([each.size for each in keys[:-1]]))
        return [part.reshape(each.shape) for part, each in zip(parts, keys, strict=True)]

    def _restated(self, ads: pl.Series, entries: Array) -> pl.DataFrame:
        """Changes that log these entries again, at the newest time that each was seen.

        The log has only a value's first sighting, so an older change that arrives late would
        otherwise seem to replace it.
        """
        texts = self._texts.get(entries["value"].copy())
        fields, undated = entries["slot"].astype(np.int64), np.zeros(len(entries), bool)
        rows = _changes(entries["time_us"].copy(), ads, fields, texts, undated)
        return rows.unique(maintain_order=True)

    def _filled(self, column: pl.Series, values: Array, missing: Array) -> pl.Series:
        distinct, each = np.unique(values * missing, return_inverse=True)
        texts = self._texts.get(distinct).gather(each)
        return texts.zip_with(pl.Series(missing), column).alias(column.name)
