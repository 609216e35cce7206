"""The gate: what a candidate must show on the newest rows before it is published."""

import numpy as np

from clickloom_models import metrics
from clickloom_models.click.fit import ClickFitter
from clickloom_models.click.model import ClickModel
from clickloom_models.jit import Array
from clickloom_workers.training.sample import Sample

LEAST_CLICKS = 30
# The cap keeps the held-out period short on a busy stream, so the candidate sees recent rows.
_HELD_SHARE, _MOST_CLICKS = 0.15, 3000
# Hold out at least this long: an exported log lacks the clicks on its last seconds' impressions.
_LEAST_US = 600_000_000
_ROUNDING = 1e-9


def held_out_from(sample: Sample) -> int:
    """The time at which the held-out rows begin. The ads of one page stay on one side."""
    times_us = sample.rows.times_us[sample.clicked]
    clicks = max(int(len(times_us) * _HELD_SHARE), LEAST_CLICKS)
    recent_us = min(times_us[-min(clicks, _MOST_CLICKS)], times_us[-1] - _LEAST_US)
    return int(max(times_us[-clicks], recent_us))


def fit_candidate(fitter: ClickFitter, sample: Sample, held: Sample) -> ClickModel:
    """Fit to the rows before the held-out ones."""
    earlier = sample.take(slice(len(sample) - len(held)))
    return fitter.fit(earlier.rows, earlier.clicked, earlier.weights)


def refit(fitter: ClickFitter, sample: Sample, held: Sample, tolerance: float) -> ClickModel | None:
    """The candidate, refitted with the held-out rows. None if it then fails the checks."""
    model = fitter.refit(sample.rows, sample.clicked, sample.weights)
    return None if fault(held, model.predict(held.rows), tolerance) else model


def fault(held: Sample, predicted: Array, tolerance: float) -> str | None:
    """Why these predictions are not fit to serve, if they are not."""
    if not ((predicted > 0) & (predicted < 1)).all():
        return "Some of the candidate's predictions are not probabilities."
    entropy = metrics.normalized_entropy(held.clicked, predicted, held.weights)
    if not entropy < 1:
        return f"The candidate does not beat a constant rate (normalized entropy {entropy:.3f})."
    top = held.rows.positions == 1
    for where, rows in (("in all", top | ~top), ("at position 1", top), ("lower down", ~top)):
        weights, clicked = held.weights[rows], held.clicked[rows]
        expected, observed = weights @ predicted[rows], weights @ clicked
        chance = 2 * np.sqrt(weights**2 @ (clicked - predicted[rows]) ** 2)
        if abs(expected - observed) > tolerance * observed + max(chance, 3):
            return (
                f"The candidate is not calibrated: it predicts {expected:,.0f} clicks {where}, "
                f"and {observed:,.0f} came."
            )
    return None


def is_better(held: Sample, predicted: Array, live: Array) -> bool:
    """A tie keeps the live model, so that a stalled log does not fill the registry with copies."""
    gap = metrics.log_loss_difference(held.clicked, predicted, live, held.weights)
    return not gap.estimate >= -_ROUNDING
