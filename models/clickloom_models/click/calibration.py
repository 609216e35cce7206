"""Calibration: the slope and intercept of the log odds, and each position's examination rate."""

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit

from clickloom_models.click.bins import CODES
from clickloom_models.click.options import MAX_POSITION
from clickloom_models.jit import Array

_SLOPE_PRIOR = 16.0  # The precision of the Gaussian prior that the slope is 1.
_CODE_PRIOR = 10.0  # The precision of the prior that a code's shift is 0.
_PRIOR_CLICKS = 2.0


def fit_slope(logits: Array, clicked: Array, weights: Array) -> tuple[float, float]:
    """The factor on held-out log odds that fits them best, and their summed loss with it."""
    centre = logits.mean()
    spread = logits - centre

    def loss(point: Array) -> tuple[float, Array]:
        slope, shift = point
        scaled = centre + shift + slope * spread
        errors = weights * (expit(scaled) - clicked)
        total = (weights * (np.logaddexp(0, scaled) - clicked * scaled)).sum()
        total += (_SLOPE_PRIOR * (slope - 1) ** 2 + shift**2) / 2
        by_slope = (errors * spread).sum() + _SLOPE_PRIOR * (slope - 1)
        return total, np.array([by_slope, errors.sum() + shift])

    best = minimize(loss, [1.0, 0.0], jac=True, bounds=[(0.05, 2), (None, None)], tol=1e-7)
    return float(best.x[0]), float(best.fun)


def fit_shift(logits: Array, clicked: Array, weights: Array) -> float:
    """What to add to the log odds so that predicted clicks equal those observed."""
    observed = np.clip((weights * clicked).sum() / weights.sum(), 1e-6, 1 - 1e-6)
    reach = np.abs(logits).max() + 20

    def excess(shift: float) -> float:
        return np.average(expit(logits + shift), weights=weights) - observed

    return float(brentq(excess, -reach, reach, xtol=1e-6))


def fit_code_shifts(logits: Array, codes: Array, clicked: Array, weights: Array) -> Array:
    """What to add to each code's log odds so that it predicts its clicks, by one Newton step."""
    predicted = expit(logits + fit_shift(logits, clicked, weights))
    errors = np.bincount(codes, weights * (clicked - predicted), CODES)
    return errors / (np.bincount(codes, weights * predicted * (1 - predicted), CODES) + _CODE_PRIOR)


def fit_examination(top_logits: Array, positions: Array, clicked: Array, weights: Array) -> Array:
    """Examination rates relative to the top, in a position-based model.

    An ad's attraction is its predicted CTR at the top, so a position's rate is its clicks over
    those that the same ads would have had there. Each rate is smoothed toward the one above it.
    """
    slots = np.clip(positions, 1, MAX_POSITION) - 1
    clicks = np.bincount(slots, weights * clicked)
    top = slots == 0
    level = fit_shift(top_logits[top], clicked[top], weights[top])  # calibrated to these rows
    at_top = np.bincount(slots, weights * expit(top_logits + level))
    rates = np.ones(len(clicks))
    for slot in range(1, len(rates)):
        prior_at_top = _PRIOR_CLICKS / rates[slot - 1]
        rates[slot] = (clicks[slot] + _PRIOR_CLICKS) / (at_top[slot] + prior_at_top)
    return rates
