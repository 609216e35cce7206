"""The configured families as arrays for kernels, and the features that they give."""

from typing import NamedTuple

import numpy as np

from clickloom_featurestore.settings.families import Family, hashed_fields
from clickloom_featurestore.settings.settings import Settings
from clickloom_featurestore.storage.hash_table import entry_dtype
from clickloom_featurestore.storage.keys import hash_text
from clickloom_models.coec import STATISTICS, describe, position_rates
from clickloom_models.hashing import combine
from clickloom_models.jit import Array, inline_kernel, kernel

COUNTER = entry_dtype(("impressions", "<f8"), ("clicks", "<f8"), ("era", "<i4"))
CLOCK_KEY = np.uint64(0x5DEECE66D0C10C4B)  # its `impressions` is the stream's time

# Row 0 is the family of no fields: its one key counts everything, and gives the position rates.
FAMILY = np.dtype(
    [("salt", "<u8"), ("fields", "<u8"), ("half_life_us", "<f8"), ("first", "<i8"), ("last", "<i8")]
)


@kernel
def _make_keys(families: Array, hashes: Array, keys: Array) -> None:
    for index in range(len(families)):
        for row in range(keys.shape[1]):
            keys[index, row] = families[index].salt
        for field in range(len(hashes)):
            if families[index].fields >> np.uint64(field) & np.uint64(1):
                for row in range(keys.shape[1]):
                    keys[index, row] = combine(keys[index, row], hashes[field, row])


@inline_kernel
def half_lives(families: Array, index: int, time_us: int) -> float:
    half_life_us = families[index].half_life_us
    return time_us / half_life_us if half_life_us else 0.0


@inline_kernel
def read_key(
    families: Array,
    index: int,
    entries: Array,
    start: int,
    stop: int,
    time_us: int,
    rates: Array,
    prior_clicks: float,
    out: Array,
    row: int,
) -> None:
    """The one definition of the counter features, for serving and history. Family 0 goes first."""
    if index == 0:
        position_rates(entries, start, stop, rates, row)
    else:
        now, family = half_lives(families, index, time_us), families[index]
        describe(
            entries, start, stop, now, rates, prior_clicks, out, family.first, family.last, row
        )


def feature_names(name: str, family: Family, positions: tuple[int, ...]) -> tuple[str, ...]:
    by_position = (f"ctr_p{first}" for first in positions if family.ctr_by_position)
    return tuple(f"{name}_{statistic}" for statistic in (*STATISTICS, *by_position))


class CounterLayout(NamedTuple):
    fields: tuple[str, ...]
    names: tuple[str, ...]
    families: Array
    positions: Array
    prior_clicks: float

    @classmethod
    def of(cls, settings: Settings, only: set[str] | None = None) -> CounterLayout:
        """All the families, or those named in `only`."""
        counters, fields = settings.counters, hashed_fields(settings.attributes)
        names: tuple[str, ...] = ()
        rows = [(hash_text("*"), 0, counters.half_life.us, 0, 0)]
        for name, family in settings.families.items():
            if only is None or name in only:
                first, half_life = len(names), family.half_life or counters.half_life
                names += feature_names(name, family, counters.positions)
                mask = sum(1 << fields.index(field) for field in set(family.fields))
                rows.append((hash_text(name), mask, half_life.us, first, len(names)))
        positions = np.array(counters.positions)
        return cls(fields, names, np.array(rows, FAMILY), positions, counters.prior_clicks)

    def keys(self, hashes: Array, out: Array | None = None) -> Array:
        """uint64 [family, row] from [field, row]; 0 where a field is missing."""
        keys = np.empty((len(self.families), hashes.shape[1]), np.uint64) if out is None else out
        _make_keys(self.families, np.ascontiguousarray(hashes), keys)
        return keys

    def slots(self, positions: Array) -> Array:
        return (np.searchsorted(self.positions, positions, side="right") - 1).astype(np.uint8)
