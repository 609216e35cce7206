"""Tastes that counters cannot show: latent factors for the users and ads that were seen often.

They are fitted to what the logistic leaves unexplained, by variational alternating least squares
on one Newton step, and kept only if they help on rows later than those they were fitted to.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from clickloom_models.click.sources import locate
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array, kernel

NAME = "user_ad_affinity"
FIELDS = ("user_id", "ad_id")
_LEAST_ROWS, _MOST_IDS = 10, 50_000
_PRECISION = 4.0  # Of a factor's prior.
_ROUNDS = 15
_LEAST_EVIDENCE = 3.0  # In standard errors.
_MOST_SCALE = 2.0


@kernel
def _add(
    hashes: Array, fields: Array, users: int, keys: Array, factors: Array, totals: Array
) -> None:
    places = np.empty(2, np.int64)
    for row in range(len(totals)):
        known = True
        for side in range(2):
            key = hashes[fields[side], row]
            at, size = (users, len(keys) - users) if side else (0, users)
            while size > 1:
                half = size >> 1
                at += half * (keys[at + half] <= key)
                size -= half
            places[side], known = at, known and keys[at] == key
        for factor in range(factors.shape[1] if known else 0):
            totals[row] += factors[places[0], factor] * factors[places[1], factor]


@dataclass(frozen=True, slots=True)
class Affinity:
    users: int  # How many of the keys are users'. The rest are ads'.
    keys: Array  # uint64 [id], each part sorted
    factors: Array  # float32 [id, factor]

    def add(self, rows: FeatureRows, totals: Array) -> None:
        """Add each row's affinity to its log odds. It is 0 unless both ids are known."""
        if self.users and min(fields := locate(FIELDS, rows.fields)) >= 0:
            _add(rows.hashes, fields, self.users, self.keys, self.factors, totals)


NO_AFFINITY = Affinity(0, np.empty(0, np.uint64), np.empty((0, 0), np.float32))


def fit_affinity(
    hashes: Array, gradients: Array, curvatures: Array, early: int, rank: int
) -> Affinity:
    """From uint64 [(user, ad), row], and the slopes of each row's log likelihood."""
    (user_keys, users), (ad_keys, ads) = map(_common, hashes)
    known = np.flatnonzero((users >= 0) & (ads >= 0))
    fitted, late = np.split(known, [np.searchsorted(known, early)])
    if not len(fitted) or not len(late):
        return NO_AFFINITY

    def factorize(rows: Array, ad_factors: Array) -> tuple[Array, Array]:
        places, shape = (users[rows], ads[rows]), (len(user_keys), len(ad_keys))
        pull, hold = (csr_array((each[rows], places), shape) for each in (gradients, curvatures))
        doubt = np.zeros((len(ad_keys), rank, rank))
        for _ in range(_ROUNDS):
            user_factors, doubt = _solve(pull, hold, ad_factors, doubt)
            ad_factors, doubt = _solve(pull.T, hold.T, user_factors, doubt)
        return user_factors, ad_factors

    start = np.random.default_rng(0).normal(0, _PRECISION**-0.5, (len(ad_keys), rank))
    user_factors, ad_factors = factorize(fitted, start)
    products = (user_factors[users[late]] * ad_factors[ads[late]]).sum(axis=1)
    scores, information = gradients[late] * products, curvatures[late] @ products**2
    if not scores.sum() > _LEAST_EVIDENCE * np.sqrt(scores @ scores):
        return NO_AFFINITY
    user_factors, ad_factors = factorize(known, start)
    scale = min(scores.sum() / information, _MOST_SCALE)
    factors = np.concatenate([user_factors * scale, ad_factors], dtype=np.float32)
    return Affinity(len(user_keys), np.concatenate([user_keys, ad_keys]), factors)


def _common(hashes: Array) -> tuple[Array, Array]:
    """The commonest ids, sorted, and each row's place among them, or -1."""
    keys, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    counts[keys == 0] = 0
    kept = counts >= _LEAST_ROWS
    kept[np.argsort(-counts, kind="stable")[_MOST_IDS:]] = False
    return keys[kept], np.where(kept, np.cumsum(kept) - 1, -1)[places]


def _solve(pull: csr_array, hold: csr_array, other: Array, doubt: Array) -> tuple[Array, Array]:
    """One side's posterior means and covariances, given the other's."""
    count, rank = other.shape
    moments = (other[:, :, None] * other[:, None, :] + doubt).reshape(count, -1)
    covariances = np.linalg.inv(
        (hold @ moments).reshape(-1, rank, rank) + _PRECISION * np.eye(rank)
    )
    return np.einsum("ijk,ik->ij", covariances, pull @ other), covariances
