"""The six similarity features (Lee and Hu, section 5). Serving and logging both run this."""

import numpy as np

from clickloom_models.embedding.bags import (
    DESCRIPTION,
    QUERY,
    TITLE,
    Bags,
    Matrix,
    dot,
    find_bags,
    mean_row,
    prefetch_rows,
    sigmoid,
    still_owned,
)
from clickloom_models.embedding.labels import offset_at
from clickloom_models.embedding.state import AD_BIAS, QUERY_BIAS, READY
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


@step
def _score(matrix: Matrix, bags: Bags, row: int, means: Array, values: Array) -> None:
    spans = bags.spans[row]
    if (
        row == 0
        or bags.spans[row - 1, QUERY, 0] != spans[QUERY, 0]
        or (bags.spans[row - 1, QUERY, 1] != spans[QUERY, 1])
    ):  # the ads of one page share their query
        mean_row(matrix.vectors, bags.rows, spans[QUERY, 0], spans[QUERY, 1], means, QUERY)
    query_norm = dot(means, QUERY, means, QUERY)
    base = offset_at(matrix.shared, 1) + means[QUERY, QUERY_BIAS]
    cosines, sigmoids = 0.0, 0.0
    for part in range(TITLE, DESCRIPTION + 1):
        if spans[part, 0] == spans[part, 1]:
            continue
        mean_row(matrix.vectors, bags.rows, spans[part, 0], spans[part, 1], means, part)
        product = dot(means, QUERY, means, part)
        cosine = product / max(np.sqrt(query_norm * dot(means, part, means, part)), 1e-12)
        cosine = min(max(cosine, -1.0), 1.0)
        chance = sigmoid(base + means[part, AD_BIAS] + product)
        cosines, sigmoids = cosines + cosine, sigmoids + chance
        values[_COSINE + part - TITLE, row], values[_COSINE + _SUM, row] = cosine, cosines
        values[_SIGMOID + part - TITLE, row], values[_SIGMOID + _SUM, row] = chance, sigmoids


@step
def _set_missing(values: Array, row: int) -> None:
    for feature in range(len(values)):
        values[feature, row] = np.nan


@kernel
def similarities(matrix: Matrix, query: Words, title: Words, description: Words) -> Array:
    """float32 [feature, row]. NaN where the query, or that part of the ad, has no known word."""
    spans, rows, words = find_bags(matrix, query, title, description)
    bags = Bags(spans, rows, words)
    values = np.empty((6, len(spans)), np.float32)
    means = np.empty((3, matrix.vectors.shape[1]), np.float32)
    for row in range(len(spans)):
        prefetch_rows(bags, matrix.vectors, row + 1)
        _set_missing(values, row)
        if spans[row, QUERY, 0] < spans[row, QUERY, 1]:
            _score(matrix, bags, row, means, values)
            # The ordered read keeps the check of owners after the reads of their vectors.
            if not load_ordered(matrix.header, READY) or not still_owned(bags, matrix.words, row):
                _set_missing(values, row)
    return values
