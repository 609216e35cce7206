"""The embeddings alone, for a notebook or a scikit-learn pipeline."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.metrics import roc_auc_score
from sklearn.utils.validation import check_is_fitted

from clickloom_models.embedding.fitted_rows import FittedRows, RowIds
from clickloom_models.embedding.frames import read_positions, read_texts, read_times_us
from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_models.text.tokens import AdTexts

_DEFAULTS = EmbeddingOptions()
_BATCH_ROWS = 8192
_FIRST_BATCH_ROWS = 64  # batches grow, so that a small table is not all scored untrained


class InSampleWarning(UserWarning):
    """Features were asked for rows whose labels they have learned from."""


class EmbeddingTransformer(TransformerMixin, BaseEstimator):
    """Turns `query`, `title` and `description` into the six similarities; NaN is missing.

    `X` is a pandas or Polars frame in time order, and may have the columns `position` and
    `timestamp`. `y` is whether each row was clicked. The parameters are `EmbeddingOptions`.

    >>> import polars as pl
    >>> ads = pl.DataFrame({"query": "watch", "title": ["clock", "sock"] * 50})
    >>> features = EmbeddingTransformer().fit_transform(ads, [1, 0] * 50)
    >>> clock, sock = features[-2:, 0]
    >>> bool(clock > sock)
    True
    """

    def __init__(
        self,
        *,
        method: str = _DEFAULTS.method,
        dimension: int = _DEFAULTS.dimension,
        min_count: int = _DEFAULTS.min_count,
        capacity: int = _DEFAULTS.capacity,
        threads: int = _DEFAULTS.threads,
        optimizer: str = _DEFAULTS.optimizer,
        learning_rate: float = _DEFAULTS.learning_rate,
        negative_weight: float = _DEFAULTS.negative_weight,
        loss: str = _DEFAULTS.loss,
        l1: float = _DEFAULTS.l1,
        window: int = _DEFAULTS.window,
        negatives: int = _DEFAULTS.negatives,
        vectors: str | Path = _DEFAULTS.vectors,
    ) -> None:
        self.method, self.dimension, self.min_count = method, dimension, min_count
        self.capacity, self.threads, self.optimizer = capacity, threads, optimizer
        self.learning_rate, self.negative_weight, self.loss = learning_rate, negative_weight, loss
        self.l1, self.window, self.negatives, self.vectors = l1, window, negatives, vectors

    def fit(self, X: Any, y: Any) -> Self:
        self._start()
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any) -> Self:
        if not hasattr(self, "embedding_"):
            self._start()
        for batch in self._record_fitted(X, y).batches():
            self.embedding_.train(*batch)
        return self

    def fit_transform(self, X: Any, y: Any) -> Array:
        """Score each row before training on it, so that no row's features hold its own label.

        `fit(X, y).transform(X)` does hold them, and misleads any model fitted to the result.
        """
        self._start()
        scores = []
        for batch in self._record_fitted(X, y).batches():
            scores.append(self.embedding_.similarities(batch.texts))
            self.embedding_.train(*batch)
        return np.hstack(scores).T

    def transform(self, X: Any) -> Array:
        """For later rows. It warns when it is given the fitted ones."""
        check_is_fitted(self)
        texts, ids = _read(X)
        if count := self.fitted_rows_.count_reused(ids):
            warnings.warn(
                f"{count:,} rows of X are in-sample: their similarities have learned from their "
                "labels. Use fit_transform for the rows that a model is fitted to; "
                "in_sample(X) marks them.",
                InSampleWarning,
                stacklevel=3,  # scikit-learn wraps this method
            )
        return self.embedding_.similarities(texts).T

    def in_sample(self, X: Any) -> Array:
        """bool [row]: whether it has the texts of a fitted row, and no later `timestamp`."""
        check_is_fitted(self)
        return self.fitted_rows_.holds(_read(X)[1])

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        return np.array(SIMILARITY_FEATURES, object)

    def neighbors(self, text: str, count: int = 20) -> list[tuple[str, float]]:
        check_is_fitted(self)
        return self.embedding_.neighbors(text, count)

    def export(self, path: Path | str) -> None:
        """Write the vectors in word2vec's text format."""
        check_is_fitted(self)
        self.embedding_.export(path)

    def _record_fitted(self, X: Any, y: Any) -> _Rows:
        texts, ids = _read(X)
        rows = _Rows.of(texts, read_positions(X), y)
        self.fitted_rows_.add(ids)
        return rows

    def _start(self) -> None:
        given = self.get_params().items()  # a grid search passes NumPy's numbers
        plain = {name: each.item() if hasattr(each, "item") else each for name, each in given}
        try:
            options = msgspec.convert(plain | {"vectors": str(self.vectors)}, EmbeddingOptions)
        except msgspec.ValidationError as error:
            raise ClickloomError(f"EmbeddingTransformer: {error}. Correct it.") from error
        self.embedding_, self.fitted_rows_ = Embedding(options), FittedRows()


def _read(frame: Any) -> tuple[AdTexts, RowIds]:
    texts, hashes = read_texts(frame)
    return texts, RowIds(hashes, read_times_us(frame))


class _Rows(NamedTuple):
    texts: AdTexts
    clicked: Array
    positions: Array

    @classmethod
    def of(cls, texts: AdTexts, positions: Array, labels: Any) -> Self:
        clicked = np.asarray(labels)
        if not len(texts) or clicked.shape != (len(texts),) or not np.isin(clicked, (0, 1)).all():
            raise ClickloomError(f"X has {len(texts)} rows. Give rows, and a y of 0 or 1 for each.")
        return cls(texts, clicked.astype(bool), positions)

    def take(self, rows: slice) -> _Rows:
        return _Rows(self.texts.take(rows), self.clicked[rows], self.positions[rows])

    def batches(self) -> list[_Rows]:
        batches, start = [], 0
        while start < len(self.clicked):
            size = min(max(start // 8, _FIRST_BATCH_ROWS), _BATCH_ROWS)
            batches.append(self.take(slice(start, start + size)))
            start += size
        return batches


class WeightSearch(NamedTuple):
    best: float
    aucs: dict[float, float]  # of `sigmoid_sum` on the other half, for each weight


def search_negative_weight(
    table: Any,
    clicked: Any,
    options: EmbeddingOptions = _DEFAULTS,
    weights: Sequence[float] = (0.05, 0.1, 0.2, 0.5, 1.0),
) -> WeightSearch:
    """The paper's grid search by two-fold cross-validation. The folds are the table's halves."""
    rows = _Rows.of(read_texts(table)[0], read_positions(table), clicked)
    middle = len(rows.clicked) // 2
    halves = rows.take(slice(middle)), rows.take(slice(middle, None))
    if any(len(np.unique(half.clicked)) < 2 for half in halves):
        raise ClickloomError("Each half needs rows with and without a click. Give more rows.")

    def auc(weight: float, training: _Rows, held_out: _Rows) -> float:
        model = Embedding(msgspec.structs.replace(options, negative_weight=weight))
        for batch in training.batches():
            model.train(*batch)
        scores = model.similarities(held_out.texts)[SIMILARITY_FEATURES.index("sigmoid_sum")]
        unknown = np.isnan(scores)
        scores[unknown] = 0 if unknown.all() else np.median(scores[~unknown])
        return float(roc_auc_score(held_out.clicked, scores))

    aucs = {weight: (auc(weight, *halves) + auc(weight, *halves[::-1])) / 2 for weight in weights}
    return WeightSearch(max(aucs, key=aucs.__getitem__), aucs)
