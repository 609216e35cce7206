"""Fitting the affinity: a factorization of the clicks, blended with the logistic's log odds.

The factors partly repeat the counters. So their weights (the blend) are fitted on rows later than
those that were factorized, and the affinity is left out unless it lowers the loss on those rows.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array, hstack
from scipy.special import chdtri, expit, logit

from clickloom_models.click.affinity import FIELDS, Affinity
from clickloom_models.click.boosting import Rows
from clickloom_models.click.calibration import fit_shift
from clickloom_models.click.factorization import Clicks, factorize
from clickloom_models.click.options import MAX_POSITION
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array

_SIDES = {"query": 1.0, "advertiser_id": 0.6}  # The scale of each as an ad's side feature.
_LEAST_ROWS, _MOST_IDS = 10, 50_000
_LEAST_KNOWN_SHARE = 0.05  # Of the late rows: those whose user and ad both have factors.
_PRIOR_CLICKS = 2.0
_CHANCE = 0.00135  # That a useless blend passes the test: three standard errors.
_NEWTON_STEPS = 6


@dataclass(frozen=True, slots=True)
class Blend:
    shift: float
    shares: Array  # Of each of `_Factors.terms`.


@dataclass(frozen=True, slots=True)
class _Factors:
    users: Array
    ads: Array
    log_coecs: Array  # [ad]. Its difference from the ad's quality is the counters' bias.

    def terms(self, users: Array, ads: Array) -> Array:
        """[row, (level, quality, log COEC, discernment, tastes)]."""
        user, ad = self.users[users], self.ads[ads]
        discernment, tastes = (user[:, 1] - 1) * ad[:, 1], (user[:, 2:] * ad[:, 2:]).sum(axis=1)
        return np.column_stack([user[:, 0], ad[:, 1], self.log_coecs[ads], discernment, tastes])

    def blended(self, blend: Blend) -> Array:
        """float32 [users then ads, factor], whose products are the blend of the terms."""
        level, quality, coec, discernment, tastes = blend.shares
        users, ads = self.users.copy(), self.ads
        users[:, 0] = blend.shift + level * users[:, 0]
        users[:, 1] = quality + discernment * (users[:, 1] - 1)
        users[:, 2:] *= tastes
        sides = [users, np.full(len(users), coec)], [ads, self.log_coecs]
        return np.concatenate([np.column_stack(side) for side in sides], dtype=np.float32)


@dataclass(frozen=True, slots=True)
class Pairs:
    """Each row's user and ad, as indexes into the keys. Index 0 is for rare and missing ids."""

    user_keys: Array
    ad_keys: Array
    users: Array
    ads: Array
    sides: tuple[tuple[float, Array], ...]
    positions: Array

    @classmethod
    def of(cls, rows: FeatureRows, fitted: Array) -> Self:
        def common(name: str) -> tuple[Array, Array]:
            return _common(rows.hashes[rows.fields.index(name), fitted])

        (user_keys, users), (ad_keys, ads) = map(common, FIELDS)
        sides = ((size, common(name)[1]) for name, size in _SIDES.items() if name in rows.fields)
        positions = rows.positions[fitted].clip(0, MAX_POSITION)
        return cls(user_keys, ad_keys, users, ads, tuple(sides), positions)

    def fit_blend(self, rows: Rows, early: int, rank: int) -> Blend | None:
        users, ads = self.users[early:], self.ads[early:]
        if np.mean((users > 0) & (ads > 0)) < _LEAST_KNOWN_SHARE:
            return None
        terms = self._factorize(rows, early, rank).terms(users, ads)
        late = Rows(rows.codes, rows.clicked[early:], rows.weights[early:], rows.logits[early:])
        # The logistic's intercept and slope on these rows are refitted first, as the baseline.
        ones = np.ones(len(users))
        _, alone = _regress(late, np.column_stack([ones, late.logits - late.logits.mean()]))
        found, both = _regress(alone, np.column_stack([ones, terms]))
        if not 2 * (alone.loss() - both.loss()) > chdtri(terms.shape[1], _CHANCE):
            return None
        shift = fit_shift(late.logits + terms @ found[1:], expit(late.logits), late.weights)
        return Blend(shift, found[1:])

    def fit_affinity(self, rows: Rows, blend: Blend, rank: int) -> Affinity:
        factors = self._factorize(rows, len(self.users), rank).blended(blend)
        keys = np.concatenate([self.user_keys, self.ad_keys])
        return Affinity(len(self.user_keys), keys, factors)

    def _factorize(self, rows: Rows, stop: int, rank: int) -> _Factors:
        users, ads, positions = self.users[:stop], self.ads[:stop], self.positions[:stop]
        clicked, weights, count = rows.clicked[:stop], rows.weights[:stop], len(self.ad_keys)
        clicks = weights * clicked
        rates = (np.bincount(positions, clicks) + 0.5) / (np.bincount(positions, weights) + 1)
        observed, expected = (
            np.bincount(ads, each, count) + _PRIOR_CLICKS
            for each in (clicks, weights * rates[positions])
        )
        shares = 1 / np.bincount(ads)[ads]
        sides = [csr_array((count, 1))]
        for size, values in self.sides:
            shown = csr_array((shares, (ads, values[:stop])), (count, values.max() + 1))
            sides.append(size * shown[:, 1:].sqrt())
        given = Clicks(users, ads, logit(rates)[positions], clicked, weights)
        factors = factorize(given, len(self.user_keys), hstack(sides, format="csr"), rank)
        return _Factors(*factors, np.log(observed / expected))


def _common(hashes: Array) -> tuple[Array, Array]:
    """0 and the commonest ids, sorted, and each row's place among them."""
    keys, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    counts[keys == 0] = 0
    kept = counts >= _LEAST_ROWS
    kept[np.argsort(-counts, kind="stable")[_MOST_IDS:]] = False
    return np.append(np.uint64(0), keys[kept]), (np.cumsum(kept) * kept)[places]


def _regress(rows: Rows, columns: Array) -> tuple[Array, Rows]:
    """A ridge logistic on top of the rows' log odds: its coefficients, and the rows with them."""
    found, fitted = np.zeros(columns.shape[1]), rows
    for _ in range(_NEWTON_STEPS):
        gradients, curvatures = fitted.slopes()
        hessian = columns.T * curvatures @ columns + np.eye(len(found))
        found += np.linalg.solve(hessian, gradients @ columns - found).clip(-1, 1)
        fitted = rows._replace(logits=rows.logits + columns @ found)
    return found, fitted
