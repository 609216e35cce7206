"""Latent factors of frequent users and ads, whose dot product is added to the log odds."""

from dataclasses import dataclass

import numpy as np

from clickloom_models.click.sources import last_at_most, locate
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array, kernel

NAME = "user_ad_affinity"
FIELDS = ("user_id", "ad_id")


@kernel
def _add(
    hashes: Array, fields: Array, users: int, keys: Array, factors: Array, totals: Array
) -> None:
    places = np.empty(2, np.int64)
    for row in range(len(totals)):
        known = True
        for side in range(2):
            key = hashes[fields[side], row]
            first, size = (users, len(keys) - users) if side else (0, users)
            at = last_at_most(keys, first, size, key)
            places[side] = at if keys[at] == key else first
            known = known and (keys[at] == key or keys[first] == 0)
        for factor in range(factors.shape[1] if known else 0):
            totals[row] += factors[places[0], factor] * factors[places[1], factor]


@dataclass(frozen=True, slots=True)
class Affinity:
    users: int  # How many of the keys are users'. The rest are ads'.
    keys: Array  # uint64 [id], each part sorted. Key 0 stands for every id not listed.
    factors: Array  # float32 [id, factor]

    def add(self, rows: FeatureRows, totals: Array) -> None:
        """Add each row's affinity to its log odds."""
        if self.users and min(fields := locate(FIELDS, rows.fields)) >= 0:
            _add(rows.hashes, fields, self.users, self.keys, self.factors, totals)


NO_AFFINITY = Affinity(0, np.empty(0, np.uint64), np.empty((0, 0), np.float32))
