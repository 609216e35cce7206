"""Each embedding method trained on the first half, and the search for the weight on negatives."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from msgspec.structs import replace

from clickloom_models import metrics
from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import EmbeddingOptions, Method
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.text.tokens import AdTexts
from clickloom_workers.evaluation.split import Split

NEGATIVE_WEIGHTS = (0.05, 0.1, 0.2, 0.5, 1.0)
_METHODS: tuple[Method, ...] = ("pretrained", "skipgram", "cbow", "jiwv", "jmv")  # as in table 2
_SCORED_ROWS = 1_000_000  # of the whole log, so about a quarter of this in a fold
_SCORE = SIMILARITY_FEATURES.index("sigmoid_sum")


@dataclass(frozen=True, slots=True)
class WeightTrial:
    negative_weight: float
    auc: float  # of `sigmoid_sum` alone, the mean of two folds


def train_methods(split: Split, options: EmbeddingOptions) -> dict[str, Embedding]:
    """Given vectors serve as they are, and as the start of the configured method alone."""
    models: dict[str, Embedding] = {}
    for method in _METHODS:
        vectors = options.vectors if method in ("pretrained", options.method) else ""
        if vectors or method != "pretrained":
            models[method] = Embedding(replace(options, method=method, vectors=vectors))
    for batch in split.first_half():
        _teach(batch, *models.values())
    return models


def search_negative_weight(split: Split, options: EmbeddingOptions) -> list[WeightTrial]:
    """Two-fold cross-validation within the first half, as in section 5 of Lee and Hu."""
    options = replace(options, method="jiwv" if options.method == "jiwv" else "jmv")
    trials = []
    for weight in NEGATIVE_WEIGHTS:
        tried = replace(options, negative_weight=weight)
        trials.append(WeightTrial(weight, sum(_fold_auc(split, tried, f) for f in (0, 1)) / 2))
    return trials


def _teach(batch: pl.DataFrame, *models: Embedding) -> None:
    if len(batch):
        texts = AdTexts.of_frame(batch)
        for model in models:
            model.train(texts, batch["clicked"].to_numpy(), batch["position"].to_numpy())


def _fold_auc(split: Split, options: EmbeddingOptions, fold: int) -> float:
    model, held = Embedding(options), pl.col("id") % 2 == fold
    for batch in split.first_half():
        _teach(batch.filter(~held), model)
    every = split.history.log.manifest.tallies.impressions // _SCORED_ROWS + 1
    held &= pl.col("id") // 2 % every == 0
    if split.history.project.settings.train.positions == "top":
        held &= pl.col("position") == 1
    clicked, scores = [np.empty(0, bool)], [np.empty(0)]
    for batch in split.first_half():
        rows = batch.filter(held)
        clicked.append(rows["clicked"].to_numpy())
        scores.append(model.similarities(AdTexts.of_frame(rows))[_SCORE])
    scored = np.isfinite(all_scores := np.concatenate(scores))
    return metrics.auc(np.concatenate(clicked)[scored], all_scores[scored])
