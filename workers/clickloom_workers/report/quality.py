"""The live model on the labelled impressions that it was not fitted to."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.features.views import feature_views
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.live_model import VersionedModel
from clickloom_featurestore.settings.settings import Settings
from clickloom_models import metrics
from clickloom_models.click.model import ClickModel
from clickloom_models.jit import Array
from clickloom_workers.evaluation.comparison import gain
from clickloom_workers.runtime.progress import OnProgress
from clickloom_workers.training.checkpoint import draw_window
from clickloom_workers.training.health import trainer_lock
from clickloom_workers.training.sample import Sample, plan_sample

_LEAST_CLICKS = 10
_EXPLAINED_ROWS = 40_000
_BINS, _ROC_POINTS = 10, 200


@dataclass(frozen=True, slots=True)
class Roc:
    auc: float
    false_positives: Array
    true_positives: Array


@dataclass(frozen=True, slots=True)
class Reliability:
    """Binned by prediction, with the same number of predicted clicks in each bin."""

    predicted: Array
    observed: Array
    margins: Array  # 95%


@dataclass(frozen=True, slots=True)
class Unseen:
    impressions: int
    quality: metrics.Quality
    reliability: Reliability
    rocs: dict[str, Roc]
    gains: dict[str, metrics.Interval]  # percent of 1 - AUC, the largest first


def score_unseen(project: Project, live: VersionedModel, on_progress: OnProgress) -> Unseen | None:
    """Uses the rows that a training run would sample now, so it can reuse that checkpoint."""
    with trainer_lock(project):
        labels = read_labels(project)
        with open_history(project) as history:
            plan = plan_sample(history, labels, project.settings.train.window.us)
            sample = draw_window(history, plan, on_progress).since(live.unseen_us)
    if not _is_enough(sample.clicked):
        return None
    predicted, top = live.model.predict(sample.rows), sample.rows.positions == 1
    parts = {"all positions": top | ~top} | ({} if top.all() else {"position 1": top})
    fitted = top if len(live.model.examination) > 1 else top | ~top
    return Unseen(
        round(sample.weights.sum()),
        metrics.quality(sample.clicked, predicted, sample.weights),
        reliability(sample.clicked, predicted, sample.weights),
        {
            name: roc(sample.clicked[rows], predicted[rows], sample.weights[rows])
            for name, rows in parts.items()
            if _is_enough(sample.clicked[rows])
        },
        _gains(
            project.settings, live.model, sample.take(np.flatnonzero(fitted)[-_EXPLAINED_ROWS:])
        ),
    )


def _is_enough(clicked: Array) -> bool:
    return bool(min(clicked.sum(), (~clicked).sum()) >= _LEAST_CLICKS)


def reliability(clicked: Array, predicted: Array, weights: Array) -> Reliability:
    _, ranks = np.unique(predicted, return_inverse=True)  # equal predictions share a bin
    expected = np.bincount(ranks, weights * predicted)
    tenths = (_BINS * (expected.cumsum() - expected / 2) / expected.sum()).astype(np.int64)
    bins = np.unique(tenths, return_inverse=True)[1][ranks]
    shown = np.bincount(bins, weights)
    chance = np.sqrt(np.bincount(bins, (weights * (clicked - predicted)) ** 2))
    sums = np.bincount(bins, weights * predicted), np.bincount(bins, weights * clicked)
    return Reliability(sums[0] / shown, sums[1] / shown, 1.96 * chance / shown)


def roc(clicked: Array, predicted: Array, weights: Array) -> Roc:
    _, ranks = np.unique(-predicted, return_inverse=True)
    passed = [np.append(0, np.bincount(ranks, weights * s).cumsum()) for s in (~clicked, clicked)]
    false, true = (each / each[-1] for each in passed)
    kept = np.unique(np.searchsorted(false + true, np.linspace(0, 2, _ROC_POINTS)))
    return Roc(metrics.auc(clicked, predicted, weights), false[kept], true[kept])


def _gains(settings: Settings, model: ClickModel, sample: Sample) -> dict[str, metrics.Interval]:
    """The model against itself with one group's contributions taken out. Nothing is refitted."""
    if not _is_enough(sample.clicked):
        return {}
    predicted, explanation = model.predict(sample.rows), model.explain(sample.rows)
    views = {name: view for view, names in feature_views(settings).items() for name in names}
    members = defaultdict[str, list[int]](list)
    for index, name in enumerate(explanation.names):
        families = [family for family in settings.families if name.startswith(f"{family}_")]
        derived = f"{max(families, key=len)}_stats" if families else name
        members[views.get(name, derived)].append(index)
    gains = {}
    for group, indices in members.items():
        if (added := explanation.contributions[indices].sum(axis=0)).std() > 1e-9:
            without = expit(logit(predicted) - added)
            gains[group] = gain(sample, predicted, without).auc_loss_reduction_percent
    finite = [item for item in gains.items() if np.isfinite(item[1].high)]
    return dict(sorted(finite, key=lambda item: -item[1].estimate))
