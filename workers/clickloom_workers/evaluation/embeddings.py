"""Each embedding method trained on the first half, and the search for the weight on negatives."""

from dataclasses import dataclass

import polars as pl
from msgspec.structs import replace

from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import EmbeddingOptions, Method
from clickloom_models.text.tokens import AdTexts
from clickloom_workers.evaluation.split import Split

_METHODS: tuple[Method, ...] = ("pretrained", "skipgram", "cbow", "jiwv", "jmv")  # as in table 2
_SEARCH_ROWS = 500_000


@dataclass(frozen=True, slots=True)
class WeightTrial:
    negative_weight: float
    auc: float  # of `sigmoid_sum` alone, the mean of two folds


def train_methods(split: Split, options: EmbeddingOptions) -> dict[str, Embedding]:
    """Given vectors are evaluated unchanged, and also initialize the configured method."""
    models: dict[str, Embedding] = {}
    for method in _METHODS:
        vectors = options.vectors if method in ("pretrained", options.method) else ""
        if vectors or method != "pretrained":
            models[method] = Embedding(replace(options, method=method, vectors=vectors))
    for batch in split.first_half():
        texts = AdTexts.of_frame(batch)
        for model in models.values():
            model.train(texts, batch["clicked"].to_numpy(), batch["position"].to_numpy())
    return models


def try_negative_weights(split: Split, options: EmbeddingOptions) -> list[WeightTrial]:
    """Two-fold cross-validation on a sample of the first half, as in section 5 of Lee and Hu."""
    from clickloom_models.embedding.transformer import search_negative_weight

    every = split.history.log.manifest.event_counts.impressions // 2 // _SEARCH_ROWS + 1
    rows = pl.concat(batch.gather_every(every) for batch in split.first_half())
    options = replace(options, method="jiwv" if options.method == "jiwv" else "jmv")
    search = search_negative_weight(rows, rows["clicked"].to_numpy(), options)
    return [WeightTrial(*trial) for trial in search.aucs.items()]
