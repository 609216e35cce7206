"""Scoring the live model on labels as they close."""

from math import isfinite

import numpy as np

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.live_model import LiveModel, VersionedModel
from clickloom_models import metrics
from clickloom_models.click.model import ClickModel
from clickloom_models.click.sources import CLOCK
from clickloom_models.jit import Array
from clickloom_workers.training.checkpoint import draw_newest
from clickloom_workers.training.health import LiveQuality, read_health, record, trainer_lock
from clickloom_workers.training.sample import Sample, plan_since

_LEAST_CLICKS = 400  # so that chance moves calibration by about 5%
_DRIFT_ROWS, _DRIFT_FEATURES = 5000, 10


def measures(sample: Sample, predicted: Array) -> dict[str, float | None]:
    quality = metrics.quality(sample.clicked, predicted, sample.weights)
    names = ("auc", "log_loss", "normalized_entropy", "calibration")
    return {name: value if isfinite(value := getattr(quality, name)) else None for name in names}


def score_live(project: Project) -> LiveQuality | None:
    """Score and record the labels closed since the last score, or wait for more of them."""
    with trainer_lock(project):
        labels, live = read_labels(project), LiveModel(project.models).current()
        if live is None or (start_us := _scored_until(project, live)) >= labels.closed_us:
            return None
        with open_history(project) as history:
            sample = draw_newest(history, plan_since(history, labels, start_us))
        return score_sample(project, live, sample)


def score_sample(project: Project, live: VersionedModel, sample: Sample) -> LiveQuality | None:
    """The caller holds the trainer's lock."""
    sample = sample.since(_scored_until(project, live))
    if not live.unseen_us or sample.clicked.sum() < _LEAST_CLICKS:
        return None
    quality = LiveQuality(
        version=live.version,
        start_us=int(sample.rows.times_us[0]),
        stop_us=int(sample.rows.times_us[-1]) + 1,
        impressions=round(sample.weights.sum()),
        clicks=round(sample.weights[sample.clicked].sum()),
        drift=_drift(live.model, sample),
        **measures(sample, live.model.predict(sample.rows)),
    )
    record(project, quality)
    return quality


def _scored_until(project: Project, live: VersionedModel) -> int:
    return max([live.unseen_us, *(each.stop_us for each in read_health(project).quality[-1:])])


def _drift(model: ClickModel, sample: Sample) -> dict[str, float]:
    """A contribution is measured from the average fitted row, so its mean is what has moved."""
    top_only = len(model.examination) > 1
    alike = np.flatnonzero((sample.rows.positions == 1) | (not top_only))
    if not len(alike):
        return {}
    sample = sample.take(alike[:: len(alike) // _DRIFT_ROWS + 1])
    explanation = model.explain(sample.rows)
    moved = np.average(explanation.contributions, axis=1, weights=sample.weights)
    moved[np.isin(explanation.names, CLOCK)] = 0  # a short period always has an unusual hour
    most = np.argsort(-np.abs(moved))[:_DRIFT_FEATURES]
    return {explanation.names[at]: round(float(moved[at]), 4) for at in most}
