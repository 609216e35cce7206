"""The six similarity features (Lee and Hu, section 5). Serving and logging both run this."""

from typing import NamedTuple

import numpy as np

from clickloom_models.embedding.bags import (
    DESCRIPTION,
    QUERY,
    TITLE,
    Bags,
    dot,
    find_bags,
    pool,
    prefetch_rows,
    sigmoid,
    still_owned,
)
from clickloom_models.embedding.labels import offset_at
from clickloom_models.embedding.logits import part_logit, share_of, span
from clickloom_models.embedding.state import CALIBRATED, QUERY_BIAS, READY, State
from clickloom_models.jit import Array, kernel, load_ordered, step
from clickloom_models.text.tokens import Words

SIMILARITY_FEATURES = (
    "cosine_title",
    "cosine_description",
    "cosine_sum",
    "sigmoid_title",
    "sigmoid_description",
    "sigmoid_sum",
)
_COSINE, _SIGMOID, _SUM = 0, 3, 2


class Matrix(NamedTuple):
    """What scoring needs of a `State`. Always read-only, so that kernels compile once."""

    header: Array
    shared: Array
    buckets: Array
    links: Array
    words: Array
    vectors: Array

    @classmethod
    def of(cls, state: State) -> "Matrix":
        views = [getattr(state, name).view() for name in cls._fields]
        for view in views:
            view.flags.writeable = False
        return cls(*views)


@step
def _score(
    vectors: Array, shared: Array, calibrated: bool, bags: Bags, row: int, pooled: Array, out: Array
) -> None:
    parts = 0
    for part in range(3):
        rows = bags.rows[span(bags, row, part)]
        pool(vectors, rows, share_of(rows, calibrated), pooled, part)
        parts += part != QUERY and len(rows) > 0
    query_rows, query_norm = bags.rows[span(bags, row, QUERY)], dot(pooled, QUERY, pooled, QUERY)
    base = offset_at(shared, 1) + pooled[QUERY, QUERY_BIAS]
    # The calibrated logit sums the parts, so one part stands for all to make a click's chance.
    scale = parts if calibrated else 1
    cosines, sigmoids = 0.0, 0.0
    for part in range(TITLE, DESCRIPTION + 1):
        rows = bags.rows[span(bags, row, part)]
        if len(rows) == 0:
            continue
        lengths = max(np.sqrt(query_norm * dot(pooled, part, pooled, part)), 1e-12)
        cosine = min(max(dot(pooled, QUERY, pooled, part) / lengths, -1.0), 1.0)
        chance = sigmoid(base + scale * part_logit(vectors, shared, pooled, part, query_rows, rows))
        cosines, sigmoids = cosines + cosine, sigmoids + chance
        out[_COSINE + part - TITLE, row], out[_COSINE + _SUM, row] = cosine, cosines
        out[_SIGMOID + part - TITLE, row], out[_SIGMOID + _SUM, row] = chance, sigmoids


@step
def _set_missing(values: Array, row: int) -> None:
    for feature in range(len(values)):
        values[feature, row] = np.nan


@kernel
def similarities(matrix: Matrix, query: Words, title: Words, description: Words) -> Array:
    """float32 [feature, row]. NaN where the query, or that part of the ad, has no known word."""
    header, shared, buckets, links, owners, vectors = matrix
    spans, rows, words = find_bags(buckets, links, owners, query, title, description)
    bags = Bags(spans, rows, words)
    values = np.empty((6, len(spans)), np.float32)
    pooled = np.empty((3, vectors.shape[1]), np.float32)
    for row in range(len(spans)):
        prefetch_rows(bags, vectors, row + 1)
        _set_missing(values, row)
        if spans[row, QUERY, 0] < spans[row, QUERY, 1]:
            _score(vectors, shared, header[CALIBRATED] != 0, bags, row, pooled, values)
            # The ordered read keeps the check of owners after the reads of their vectors.
            if not load_ordered(header, READY) or not still_owned(bags, owners, row):
                _set_missing(values, row)
    return values
