"""The six similarity features (Lee and Hu, section 5). Serving and logging both run this."""

from typing import NamedTuple

import numpy as np

from clickloom_models.embedding.bags import (
    DESCRIPTION,
    QUERY,
    TITLE,
    Bags,
    find_bags,
    prefetch_lists,
    prefetch_rows,
    size_of,
    span,
    still_owned,
)
from clickloom_models.embedding.labels import offset_at
from clickloom_models.embedding.lanes import dot, pool, single
from clickloom_models.embedding.logits import share_of, sigmoid, word_terms
from clickloom_models.embedding.state import CALIBRATED, QUERY_BIAS, READY, SQUARES, State
from clickloom_models.jit import Array, inline_kernel, kernel, load_ordered, prefetch
from clickloom_models.text.tokens import Words

SIMILARITY_FEATURES = (
    "cosine_title",
    "cosine_description",
    "cosine_sum",
    "sigmoid_title",
    "sigmoid_description",
    "sigmoid_sum",
)
_PREFETCH_ROWS = 4
_FEATURES = len(SIMILARITY_FEATURES)
_COSINE, _SIGMOID, _SUM = 0, 3, 2
_ONE, _LEAST_LENGTH = single(1), single(1e-12)


class Matrix(NamedTuple):
    """What scoring needs of a `State`. Always read-only, so that kernels compile once."""

    header: Array
    shared: Array
    buckets: Array
    links: Array
    words: Array
    vectors: Array

    @classmethod
    def of(cls, state: State) -> Matrix:
        views = [getattr(state, name).view() for name in cls._fields]
        for view in views:
            view.flags.writeable = False
        return cls(*views)


@inline_kernel
def _order_by_title(spans: Array, places: Array, order: Array) -> None:
    """A counting sort, after which the rows of one ad follow each other."""
    for start in range(len(places)):
        places[start] = 0
    for row in range(len(spans)):
        places[spans[row, TITLE, 0] + 1] += 1
    for start in range(1, len(places)):
        places[start] += places[start - 1]
    for row in range(len(spans)):
        order[places[spans[row, TITLE, 0]]] = row
        places[spans[row, TITLE, 0]] += 1


@inline_kernel
def _score(matrix: Matrix, bags: Bags, row: int, pooled: Array, out: Array) -> None:
    vectors, shared = matrix.vectors, matrix.shared
    offset = offset_at(shared, 1) + pooled[QUERY, QUERY_BIAS]
    # The calibrated logit sums both parts, so one part is doubled to give a click probability.
    both = size_of(bags, row, TITLE) > 0 and size_of(bags, row, DESCRIPTION) > 0
    scale = single(2 if both and matrix.header[CALIBRATED] else 1)
    cosines = sigmoids = single(0)
    for part in range(TITLE, DESCRIPTION + 1):
        if size_of(bags, row, part) == 0:
            continue
        product = dot(pooled, QUERY, pooled, part)
        lengths = max(np.sqrt(pooled[QUERY, SQUARES] * pooled[part, SQUARES]), _LEAST_LENGTH)
        cosine = min(max(product / lengths, -_ONE), _ONE)
        terms = word_terms(vectors, shared, pooled, bags, row, part)
        chance = sigmoid(offset + scale * (product + terms))
        cosines, sigmoids = cosines + cosine, sigmoids + chance
        out[_COSINE + part - TITLE, row], out[_COSINE + _SUM, row] = cosine, cosines
        out[_SIGMOID + part - TITLE, row], out[_SIGMOID + _SUM, row] = chance, sigmoids


@inline_kernel
def _same_text(spans: Array, row: int, other: int, part: int) -> bool:
    same_start = spans[row, part, 0] == spans[other, part, 0]
    return bool(same_start & (spans[row, part, 1] == spans[other, part, 1]))


@inline_kernel
def _set_missing(values: Array, row: int) -> None:
    for feature in range(_FEATURES):
        values[feature, row] = np.nan


@inline_kernel
def _score_all(matrix: Matrix, bags: Bags, order: Array, pooled: Array, out: Array) -> None:
    """A text that repeats the previous row's is not pooled again."""
    vectors, spans, calibrated = matrix.vectors, bags.spans, matrix.header[CALIBRATED] != 0
    before = -1  # the row whose texts `pooled` holds
    for at in range(len(order)):
        row, following = order[at], order[min(at + 1, len(order) - 1)]
        prefetch(spans, 6 * order[min(at + 2 * _PREFETCH_ROWS, len(order) - 1)])
        prefetch_lists(bags, order[min(at + _PREFETCH_ROWS, len(order) - 1)])
        _set_missing(out, row)
        if size_of(bags, row, QUERY) == 0:
            continue
        for part in range(3):
            if spans[following, part, 0] != spans[row, part, 0]:
                prefetch_rows(vectors, bags.rows[span(bags, following, part)])
            if before < 0 or not _same_text(spans, row, before, part):
                rows = bags.rows[span(bags, row, part)]
                pool(vectors, rows, share_of(rows, calibrated), pooled, part)
                pooled[part, SQUARES] = dot(pooled, part, pooled, part)
        _score(matrix, bags, row, pooled, out)
        before = row


@inline_kernel
def _drop_unsound(matrix: Matrix, bags: Bags, out: Array) -> None:
    """Null the rows that were scored by an untrained matrix, or by another word's vector."""
    # The ordered read keeps the check of owners after the reads of their vectors.
    is_ready, owners, changes = load_ordered(matrix.header, READY), matrix.words, 0
    for at in range(len(bags.words)):
        changes |= owners[bags.rows[at]] ^ bags.words[at]
    if changes or not is_ready:
        for row in range(len(bags.spans)):
            if not is_ready or not still_owned(bags, owners, row):
                _set_missing(out, row)


@kernel
def similarities(matrix: Matrix, query: Words, title: Words, description: Words) -> Array:
    """float32 [feature, row]. NaN where the query, or that part of the ad, has no known word."""
    spans, rows, words = find_bags(
        matrix.buckets, matrix.links, matrix.words, query, title, description
    )
    order = np.empty(len(spans), np.int32)
    _order_by_title(spans, np.empty(len(query.tokens) + len(title.tokens) + 2, np.int32), order)
    pooled = np.empty((3, matrix.vectors.shape[1]), np.float32)
    values = np.empty((_FEATURES, len(spans)), np.float32)
    bags = Bags(spans, rows, words)
    _score_all(matrix, bags, order, pooled, values)
    _drop_unsound(matrix, bags, values)
    return values
