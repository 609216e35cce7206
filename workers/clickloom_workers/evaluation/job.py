"""Table 2 of Lee and Hu (2015), on a project's own log."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.project import Project
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.jit import Array
from clickloom_models.metrics import Quality
from clickloom_workers.evaluation.comparison import Gain, gain, quality
from clickloom_workers.evaluation.embeddings import (
    WeightTrial,
    train_methods,
    try_negative_weights,
)
from clickloom_workers.evaluation.groups import GroupGain, group_gains
from clickloom_workers.evaluation.split import Split
from clickloom_workers.runtime.progress import OnProgress, ignore_progress
from clickloom_workers.training.sample import Sample

BASELINE, LOGGED = "baseline", "logged"
_HISTORY = "query_ad_impressions"


@dataclass(frozen=True, slots=True)
class Score:
    """`model` is the baseline, a method frozen after the first half, or the logged similarities."""

    model: str
    quality: Quality
    gain: Gain | None  # over the baseline


@dataclass(frozen=True, slots=True)
class Slice:
    history: str  # the query-ad pair's earlier impressions
    scores: list[Score]


@dataclass(frozen=True, slots=True)
class Evaluation:
    positions: str
    train_us: int
    test_us: int
    negative_weight: float
    negative_weight_search: list[WeightTrial]
    scores: list[Score]
    slices: list[Slice]
    groups: list[GroupGain]


def evaluate(
    project: Project,
    *,
    search: bool = False,
    groups: bool = True,
    on_progress: OnProgress = ignore_progress,
) -> Evaluation:
    """Evaluate the log. It changes no state, so a writer may run at the same time.

    With `search`, the joint methods take the best cross-validated weight on negatives.
    """
    settings, labels = project.settings, read_labels(project)
    options = settings.embedding
    with open_history(project) as history:
        split = Split.of(history, labels)
        trials = try_negative_weights(split, options) if search else []
        if trials:
            best = max(trials, key=lambda trial: trial.auc)
            options = replace(options, negative_weight=best.negative_weight)
        on_progress(1, 10)
        holdout, similarities = split.draw(train_methods(split, options))

    model = settings.model
    plain = replace(model, exclude=(*model.exclude, *SIMILARITY_FEATURES))
    predicted = {BASELINE: holdout.predictions(plain)}
    for done, (method, values) in enumerate(similarities.items(), 3):
        on_progress(done, 10 + 8 * groups)
        predicted[method] = holdout.with_similarities(values).predictions(model)
    predicted[LOGGED] = holdout.predictions(model)

    def report(done: int, total: int) -> None:
        on_progress(9 + done, 9 + total)

    test = holdout.test
    return Evaluation(
        settings.train.positions,
        split.train_us,
        split.test_us,
        options.negative_weight,
        trials,
        _scores(test, predicted, slice(None)),
        [Slice(name, _scores(test, predicted, rows)) for name, rows in _by_history(test).items()],
        group_gains(settings, holdout, predicted[LOGGED], report) if groups else [],
    )


def _scores(test: Sample, predicted: dict[str, Array], rows: Array | slice) -> list[Score]:
    return [
        Score(
            name,
            quality(test, own, rows),
            None if name == BASELINE else gain(test, own, predicted[BASELINE], rows),
        )
        for name, own in predicted.items()
    ]


def _by_history(test: Sample) -> dict[str, Array]:
    if _HISTORY not in test.rows.names:
        return {}
    seen = test.rows.values[test.rows.names.index(_HISTORY)]
    slices = {
        "none": np.isnan(seen),
        "under 10": seen < 10,
        "10 to 100": (seen >= 10) & (seen < 100),
        "100 or more": seen >= 100,
    }
    return {name: rows for name, rows in slices.items() if rows.any()}
