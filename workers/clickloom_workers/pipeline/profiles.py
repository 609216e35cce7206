"""Telling users' profiles from the ads that share their store."""

from pathlib import Path

import numpy as np
import polars as pl

from clickloom_featurestore.catalogue.entries import AD_SALT, FIELD_ENTRY, owner_keys
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import CATALOGUE
from clickloom_featurestore.storage.keys import hash_column
from clickloom_featurestore.storage.sweep import IsDead
from clickloom_models.jit import Array


def profiles_before(log_folder: Path, time_us: int) -> IsDead:
    """The profiles of those last seen before this moment."""
    ads, known_rows = np.zeros(0, np.uint64), 0

    def is_dead(entries: Array, starts: Array) -> Array:
        nonlocal ads, known_rows
        with open_log(log_folder) as log:  # each time: an ad is in the log before it is flushed
            stop = log.manifest.table(CATALOGUE).stop
            new = log.numbered(CATALOGUE, known_rows, stop).select(pl.col("ad_id").unique())
            ad_ids = new.collect(engine="streaming")["ad_id"]
        ads, known_rows = np.union1d(ads, owner_keys(AD_SALT, hash_column(ad_ids))), stop
        last_seen_us = np.maximum.reduceat(entries.view(FIELD_ENTRY)["time_us"], starts)
        return (last_seen_us < time_us) & ~np.isin(entries["key"][starts], ads)

    return is_dead
