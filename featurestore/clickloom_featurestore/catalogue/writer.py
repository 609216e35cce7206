"""Keeping the catalogue, and completing impressions from it."""

from collections.abc import Iterator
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
    UNDATED,
    USER_SALT,
    observe,
    owner_keys,
)
from clickloom_featurestore.catalogue.texts import TextStore
from clickloom_featurestore.log.reader import END_OF_TIME_US, Log
from clickloom_featurestore.log.redo import apply_images, images_of
from clickloom_featurestore.log.tables import CATALOGUE, CATALOGUE_SCHEMA, IMPRESSIONS
from clickloom_featurestore.log.writer import LogWriter
from clickloom_featurestore.settings.families import (
    AD,
    AD_FIELDS,
    AD_PART,
    PROFILE_PART,
    USER,
    hashed_fields,
)
from clickloom_featurestore.storage.hash_table import ANY_SLOT
from clickloom_featurestore.storage.keys import hash_column, hash_fields
from clickloom_featurestore.storage.store import EntryStore
from clickloom_models.jit import Array

_FIELD_NAMES = pl.Series(AD_FIELDS)
_SIGHTING = ["ad_id", "time_us"]  # what a change has in common with the impression that gave it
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


def _filled_from(
    waiting: pl.DataFrame, events: pl.DataFrame, values: Array, missing: Array
) -> pl.DataFrame:
    """Fill `missing[field, event]` from outliers' changes, which no entry has yet."""
    for index, name in enumerate(AD_FIELDS):
        if missing[index].any() and (waiting["field"] == name).any():
            asked = events.select("time_us", "ad_id", field=pl.lit(name)).filter(missing[index])
            then = values_as_of(waiting.lazy(), asked)
            rows = np.flatnonzero(missing[index])[then.is_not_null().to_numpy()]
            values[index, rows] = hash_column(known := then.drop_nulls())
            events = events.with_columns(events[name].scatter(rows, known))
    return events


def _newest_logged_us(log: Log, shown_us: int) -> int:
    times = log.between(IMPRESSIONS, 0, shown_us + 1).select(pl.col("time_us").max())
    return int(times.collect(engine="streaming").item() or 0)


def redate_revisions(writer: LogWriter, shown_us: int) -> pl.DataFrame:
    """Move undated changes that were dated by an outlier to just after the other logged rows.

    It takes effect at the next commit. Returns their `ad_id`.
    """
    is_stale = pl.col("undated") & (pl.col("time_us") > shown_us + 1)
    later = writer.log.between(CATALOGUE, shown_us + 2, END_OF_TIME_US)
    if len(ads := later.filter(is_stale).select("ad_id").collect()):
        newest_us = _newest_logged_us(writer.log, shown_us)
        time_us = pl.when(is_stale).then(newest_us + (newest_us > 0)).otherwise("time_us")
        writer.rewrite(
            CATALOGUE,
            lambda segment: segment.max_us > shown_us + 1,
            lambda rows: rows.with_columns(time_us=time_us).collect(),
        )
    return ads


class CatalogueWriter:
    def __init__(self, store: EntryStore, texts: TextStore) -> None:
        self.store, self._texts = store, texts
        self._chunk = len(store.table.entries) // 128  # rows whose entries surely fit the table

    def resolve(
        self, events: pl.DataFrame, hashes: Array, log: Log, before_us: int, after_us: int
    ) -> Resolved:
        """Take in ads and impressions in time order, and complete their ad fields and `hashes`.

        The times are the newest impression's before and after these events, outliers aside.
        """
        times_us = events["time_us"].to_numpy(writable=True)
        shown_us = times_us * (events["position"].to_numpy() > 0)
        is_outlier = shown_us > after_us
        # An undated change holds from just after the newest impression so far.
        earlier_us = before_us if before_us <= after_us else _newest_logged_us(log, after_us)
        newest_us = np.maximum.accumulate(shown_us * ~is_outlier).clip(earlier_us)
        arrivals_us = newest_us + (newest_us > 0)
        ads, ad_of = np.unique(hashes[AD], return_inverse=True)
        users, user_of = np.unique(hashes[USER], return_inverse=True)
        profiles = hashes[PROFILE_PART].copy()  # profiles fill lookups, never impressions
        ad_rows, user_rows = self._reserve(
            (owner_keys(AD_SALT, ads), np.ones(len(AD_FIELDS), bool)),
            (owner_keys(USER_SALT, users), profiles.max(axis=1, initial=0) != 0),
        )
        entries, versions = self.store.table.entries.view(FIELD_ENTRY), self.store.table.versions
        is_given = hashes[AD_PART] != 0
        outcomes, standing = observe(
            entries, versions, ad_rows, ad_of, times_us, arrivals_us, is_outlier, hashes[AD_PART]
        )
        observe(entries, versions, user_rows, user_of, times_us, times_us, is_outlier, profiles)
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
        if (missing := is_outlier & ~is_given).any():
            waiting = log.between(CATALOGUE, after_us + 1, END_OF_TIME_US).drop("seq").collect()
            waiting = waiting.vstack(changes.filter(pl.col("time_us") > after_us))
            events = _filled_from(waiting, events, hashes[AD_PART], missing)
        given = pl.Series("given", np.packbits(is_given, axis=0, bitorder="little")[0])
        events = events.with_columns(given)
        return Resolved(events, changes, self._images(ad_rows, user_rows))

    def follow(self, writer: LogWriter, before_us: int, after_us: int) -> Iterator[pl.DataFrame]:
        """Learn the logged outliers that the stream has reached, or unlearn those it has left.

        The times are as in `resolve`. Yields after-images.
        """
        log = writer.log
        crossed = log.between(IMPRESSIONS, *sorted((before_us + 1, after_us + 1)))
        if after_us > before_us:
            changes = log.between(CATALOGUE, before_us + 1, after_us + 1)
            yield from self.replay(
                log,
                changes.join(crossed, _SIGHTING, "semi", maintain_order="left"),
                crossed,
                after_us,
            )
            return
        ads = pl.concat([crossed.select("ad_id"), redate_revisions(writer, after_us).lazy()])
        for salt, owners in ((AD_SALT, ads), (USER_SALT, crossed.select("user_id"))):
            for rows in owners.collect_batches(chunk_size=self._chunk):
                yield self._clear(np.unique(owner_keys(salt, hash_column(rows.to_series()))))
        changes = writer.log.scan(CATALOGUE).join(ads, "ad_id", "semi", maintain_order="left")
        shown = log.scan(IMPRESSIONS).join(crossed, "user_id", "semi", maintain_order="left")
        yield from self.replay(writer.log, changes, shown, after_us)
        yield from self.replay_sightings(log.scan(IMPRESSIONS).join(ads, "ad_id", "semi"), after_us)

    def replay(
        self, log: Log, changes: pl.LazyFrame, impressions: pl.LazyFrame, shown_us: int
    ) -> Iterator[pl.DataFrame]:
        """Learn ads from logged changes, and profiles from impressions. Yields after-images."""
        outliers = log.between(IMPRESSIONS, shown_us + 1, END_OF_TIME_US)
        changes = changes.join(outliers, _SIGHTING, "anti", maintain_order="left")
        for rows in changes.collect_batches(chunk_size=self._chunk):
            is_field = rows["field"].to_numpy() == _FIELD_NAMES.to_numpy()[:, None]
            arrivals_us = rows["time_us"].to_numpy(writable=True)
            times_us = arrivals_us * ~rows["undated"].fill_null(False).to_numpy()
            values = is_field * hash_column(rows["value"])
            yield self._learn(*self._ad_entries(rows), times_us, arrivals_us, values)
        fields = hashed_fields(tuple(log.manifest.fingerprint["attributes"]))
        for rows in impressions.collect_batches(chunk_size=self._chunk):
            hashes = hash_fields(rows, fields)
            hashes[AD] = 0
            yield self.resolve(rows, hashes, log, shown_us, shown_us).redo

    def replay_sightings(self, impressions: pl.LazyFrame, shown_us: int) -> Iterator[pl.DataFrame]:
        """After `replay`, learn when each ad's values were last seen. Yields after-images.

        A change has only the first sighting, so a late row would override a newer value.
        """
        seen = impressions.filter(pl.col("time_us") <= shown_us, pl.col("given") > 0)
        seen = seen.select("time_us", "given", "ad_id", *AD_FIELDS)
        for rows in seen.collect_batches(chunk_size=self._chunk):
            places, ad_of = self._ad_entries(rows)
            values, times_us = hash_fields(rows, AD_FIELDS), rows["time_us"].to_numpy(writable=True)
            given = rows["given"].to_numpy()[None]
            values *= np.unpackbits(given, axis=0, count=len(AD_FIELDS), bitorder="little")
            values *= values == self.store.table.entries.view(FIELD_ENTRY)["value"][places[ad_of].T]
            yield self._learn(places, ad_of, times_us, times_us, values)

    def _ad_entries(self, rows: pl.DataFrame) -> tuple[Array, Array]:
        """The entries as [ad, field], and each row's ad."""
        ads, ad_of = np.unique(hash_column(rows["ad_id"]), return_inverse=True)
        return self._reserve((owner_keys(AD_SALT, ads), np.ones(len(AD_FIELDS), bool)))[0], ad_of

    def _learn(
        self, places: Array, ad_of: Array, times_us: Array, arrivals_us: Array, values: Array
    ) -> pl.DataFrame:
        entries, versions = self.store.table.entries.view(FIELD_ENTRY), self.store.table.versions
        is_outlier = np.zeros(len(ad_of), bool)
        observe(entries, versions, places, ad_of, times_us, arrivals_us, is_outlier, values)
        return self._images(places)

    def _clear(self, keys: Array) -> pl.DataFrame:
        self.store.reserve(keys, np.full(len(keys), ANY_SLOT, np.uint8))  # brings them from disk
        entries = self.store.table.entries
        images = images_of(entries[np.isin(entries["key"], keys[keys != 0])])
        images = images.with_columns(pl.col("first", "second", "tag", "spare") * 0)
        apply_images(self.store, images)
        return images

    def _images(self, *places: Array) -> pl.DataFrame:
        rows = np.concatenate(places, axis=None)
        changed = self.store.table.entries.take(rows[rows >= 0])
        return images_of(changed[changed.view(FIELD_ENTRY)["value"] != 0])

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
        fields, undated = entries["slot"].astype(np.int64), entries["spare"] & UNDATED > 0
        rows = _changes(entries["time_us"].copy(), ads, fields, texts, undated)
        return rows.unique(maintain_order=True)

    def _filled(self, column: pl.Series, values: Array, missing: Array) -> pl.Series:
        distinct, each = np.unique(values * missing, return_inverse=True)
        texts = self._texts.get(distinct).gather(each)
        return texts.zip_with(pl.Series(missing), column).alias(column.name)
