"""How many counters the default families make of a simulated log."""

import json
from pathlib import Path
from typing import NamedTuple

import polars as pl

from benchmarks.inputs import SEED, cached
from clickloom_featurestore.settings.loading import make_settings
from clickloom_featurestore.storage.hash_table import ENTRY
from clickloom_workers.simulator.market import Market

AGE_BANDS = (18, 25, 35, 45, 55, 65)  # where each but the first starts
_ONE_IN = 64


class KeyCounts(NamedTuple):
    keys: int
    entries: int  # a key has one for each position slot that it was seen in

    @property
    def table_bytes(self) -> int:
        return self.entries * ENTRY.itemsize


def key_counts(impressions: int, first: int) -> KeyCounts:
    """In the first impressions of `events(impressions)`, estimated from a sample of the keys."""
    settings = make_settings({})
    slot = pl.sum_horizontal(pl.col("position") >= each for each in settings.counters.positions)
    band = pl.sum_horizontal(pl.col("age") >= each for each in AGE_BANDS)

    def sampled(rows: pl.DataFrame, seed: int, fields: tuple[str, ...]) -> pl.LazyFrame:
        keys = rows.lazy().drop_nulls(fields).select("slot", key=pl.struct(fields).hash(seed))
        return keys.filter(pl.col("key") < 2**64 // _ONE_IN).unique()

    def make(folder: Path) -> None:
        found, left = [], first
        for chunk in Market(impressions, SEED).chunks():
            rows = chunk.impressions.head(left)
            rows = rows.with_columns(slot=slot, age_band=pl.when(pl.col("age") > 0).then(band))
            families = enumerate(settings.families.values())
            found += pl.collect_all(sampled(rows, seed, each.fields) for seed, each in families)
            if not (left := left - len(rows)):
                break
        entries = pl.concat(found).unique()
        counts = [entries["key"].n_unique() * _ONE_IN, len(entries) * _ONE_IN]
        (folder / "counts.json").write_text(json.dumps(counts))

    folder = cached(f"keys-{impressions}-{first}", make)
    return KeyCounts(*json.loads((folder / "counts.json").read_text()))
