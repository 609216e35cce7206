"""Clicks as a product of users' and ads' factors, by variational alternating Newton steps.

    log odds = offset + user's level + user's discernment * ad's quality + tastes . traits

This is item response theory's two-parameter model with latent factors added. Unlike COEC, an ad's
quality is adjusted for who saw the ad, and a user who clicks at random barely affects it.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, sparray
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit

from clickloom_models.jit import Array

# The priors' precisions: a user's level, discernment and tastes; an ad's constant 1, its quality
# and its traits.
_USER, _AD = (1.0, 5.0, 2.5), (1e7, 3.0, 10.0)
_SIDE_PRECISION = 1.0  # Of a side feature's effect, relative to the prior of an ad's own factors.
_ROUNDS, _SIDE_STEPS = 30, 5
_LEAST_CURVATURE = 0.02  # Keeps a Newton step short where a prediction is near 0 or 1.


class Clicks(NamedTuple):
    users: Array  # int64 [row], from 0
    ads: Array
    offsets: Array
    clicked: Array
    weights: Array


def factorize(rows: Clicks, user_count: int, sides: sparray, rank: int) -> tuple[Array, Array]:
    """[user, (level, discernment, *tastes)] and [ad, (1, quality, *traits)].

    `sides` is [ad, query or advertiser]. Ads that share those get a similar prior mean.
    """
    users, ads, offsets, clicked, weights = _merged(rows)
    pattern = ads, np.searchsorted(users, np.arange(user_count + 1))
    shape = user_count, sides.shape[0]
    user_precision, ad_precision = (np.repeat(each, [1, 1, rank]) for each in (_USER, _AD))
    user_means, ad_means = np.zeros((shape[0], rank + 2)), np.zeros((shape[1], rank + 2))
    user_means[:, 1] = ad_means[:, 0] = 1
    user_factors, ad_factors = user_means, ad_means.copy()
    ad_factors[:, 2:] = np.random.default_rng(0).normal(0, _AD[2] ** -0.5, (shape[1], rank))
    cov = np.zeros((shape[1], rank + 2, rank + 2))
    side_effects = np.zeros((sides.shape[1], rank + 1))

    def linearized() -> tuple[csr_array, csr_array]:
        """The linear and squared terms of each pair's log likelihood."""
        products = np.einsum("ij,ij->i", user_factors.take(users, 0), ad_factors.take(ads, 0))
        chances = expit(offsets + products)
        square = weights * np.maximum(chances * (1 - chances), _LEAST_CURVATURE)
        linear = weights * (clicked - chances) + square * products
        return csr_array((linear, *pattern), shape), csr_array((square, *pattern), shape)

    for _ in range(_ROUNDS):
        linear, square = linearized()
        user_factors, cov = _solve(linear, square, ad_factors, cov, user_means, user_precision)
        linear, square = linearized()
        ad_factors, cov = _solve(linear.T, square.T, user_factors, cov, ad_means, ad_precision)
        side_effects = _ridge(sides, ad_factors[:, 1:], side_effects)
        ad_means[:, 1:] = sides @ side_effects
    return user_factors, ad_factors


def _merged(rows: Clicks) -> Clicks:
    """In order of user, with one row for all that differ only in label and weight."""
    levels, level = np.unique(rows.offsets, return_inverse=True)
    keys = (rows.users * (rows.ads.max() + 1) + rows.ads) * len(levels) + level
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    weights = np.bincount(places, rows.weights)
    clicked = np.bincount(places, rows.weights * rows.clicked) / weights
    return Clicks(rows.users[first], rows.ads[first], rows.offsets[first], clicked, weights)


def _solve(
    linear: sparray, square: sparray, other: Array, cov: Array, means: Array, precision: Array
) -> tuple[Array, Array]:
    """One side's posterior means and covariances, given the other's: `other` and `cov`."""
    count, width = other.shape
    moments = (other[:, :, None] * other[:, None, :] + cov).reshape(count, -1)
    covariances = np.linalg.inv((square @ moments).reshape(-1, width, width) + np.diag(precision))
    return np.einsum("ijk,ik->ij", covariances, linear @ other + means * precision), covariances


def _ridge(sides: sparray, targets: Array, start: Array) -> Array:
    """A few steps from `start` toward the ridge regression of each target on the sides."""
    scale = (sides.power(2).sum(axis=0) + _SIDE_PRECISION)[:, None] ** -0.5

    def normal(flat: Array) -> Array:
        effects = flat.reshape(start.shape) * scale
        return ((sides.T @ (sides @ effects) + _SIDE_PRECISION * effects) * scale).ravel()

    operator = LinearOperator((start.size, start.size), normal, dtype=np.float64)
    wanted = (sides.T @ targets * scale).ravel()
    found, _ = cg(operator, wanted, (start / scale).ravel(), maxiter=_SIDE_STEPS)
    return found.reshape(start.shape) * scale
