"""How good predictions are, and whether one set is better than another.

A weight is the number of impressions that a row stands for. A measure that the labels leave
undefined, such as AUC with no clicks, is NaN.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from clickloom_models.jit import Array

_MARGIN = 1e-15


@dataclass(frozen=True, slots=True)
class Quality:
    rows: int
    clicks: int  # Clicked rows, unweighted.
    auc: float
    log_loss: float
    normalized_entropy: float
    calibration: float


@dataclass(frozen=True, slots=True)
class Interval:
    estimate: float
    low: float
    high: float


def quality(clicked: Array, predicted: Array, weights: Array | None = None) -> Quality:
    measures = (auc, log_loss, normalized_entropy, calibration)
    values = (measure(clicked, predicted, weights) for measure in measures)
    return Quality(len(clicked), int(np.count_nonzero(clicked)), *values)


def auc(clicked: Array, predicted: Array, weights: Array | None = None) -> float:
    """The chance that a clicked row outranks an unclicked one; a tie counts half."""
    clicked, weights = _labels(clicked, weights)
    return _mean(_placements(clicked, predicted, weights)[clicked], weights[clicked])


def log_loss(clicked: Array, predicted: Array, weights: Array | None = None) -> float:
    clicked, weights = _labels(clicked, weights)
    return _mean(_losses(clicked, predicted), weights)


def normalized_entropy(clicked: Array, predicted: Array, weights: Array | None = None) -> float:
    """Log loss over that of always predicting the observed rate. Below 1 beats the constant."""
    rate = _mean(*_labels(clicked, weights))
    if not 0 < rate < 1:
        return np.nan
    entropy = -rate * np.log(rate) - (1 - rate) * np.log1p(-rate)
    return log_loss(clicked, predicted, weights) / float(entropy)


def calibration(clicked: Array, predicted: Array, weights: Array | None = None) -> float:
    """Predicted clicks over observed clicks."""
    clicked, weights = _labels(clicked, weights)
    return _mean(predicted, weights) / _mean(clicked, weights) if clicked.any() else np.nan


def auc_difference(
    clicked: Array, first: Array, second: Array, weights: Array | None = None, level: float = 0.95
) -> Interval:
    """The first's AUC less the second's, on the same rows (DeLong et al., 1988)."""
    clicked, weights = _labels(clicked, weights)
    gaps = _placements(clicked, first, weights) - _placements(clicked, second, weights)
    variance = sum(_variance_of_mean(gaps[side], weights[side]) for side in (clicked, ~clicked))
    return _interval(_mean(gaps[clicked], weights[clicked]), variance, level)


def log_loss_difference(
    clicked: Array, first: Array, second: Array, weights: Array | None = None, level: float = 0.95
) -> Interval:
    """The first's log loss less the second's, on the same rows."""
    clicked, weights = _labels(clicked, weights)
    gaps = _losses(clicked, first) - _losses(clicked, second)
    return _interval(_mean(gaps, weights), _variance_of_mean(gaps, weights), level)


def _labels(clicked: Array, weights: Array | None) -> tuple[Array, Array]:
    weights = np.ones(len(clicked)) if weights is None else np.asarray(weights, np.float64)
    return np.asarray(clicked) != 0, weights


def _losses(clicked: Array, predicted: Array) -> Array:
    predicted = np.asarray(predicted, np.float64)
    return -np.log(np.maximum(np.where(clicked, predicted, 1 - predicted), _MARGIN))


def _placements(clicked: Array, predicted: Array, weights: Array) -> Array:
    """For each row, the share of the other class that it is rightly ordered against."""
    if clicked.all() or not clicked.any() or np.isnan(predicted).any():
        return np.full(len(clicked), np.nan)
    _, ranks = np.unique(predicted, return_inverse=True)

    def share_below(side: Array) -> Array:
        tied = np.bincount(ranks, weights * side)
        return ((np.cumsum(tied) - tied / 2) / tied.sum())[ranks]

    return np.where(clicked, share_below(~clicked), 1 - share_below(clicked))


def _mean(values: Array, weights: Array) -> float:
    return float(np.average(values, weights=weights)) if len(values) else np.nan


def _variance_of_mean(values: Array, weights: Array) -> float:
    if len(values) < 2:
        return np.nan
    deviations = (values - _mean(values, weights)) * weights / weights.sum()
    return float((deviations**2).sum()) * len(values) / (len(values) - 1)


def _interval(estimate: float, variance: float, level: float) -> Interval:
    reach = NormalDist().inv_cdf((1 + level) / 2) * variance**0.5
    return Interval(estimate, estimate - reach, estimate + reach)
