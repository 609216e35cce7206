"""Joint mean vectors: equations 9 and 10 of Lee and Hu (2015).

The paper scores title and description with a loss each. The calibrated loss is one, over the sum of
both logits, a bias for the query's words and an offset for the position.
"""

import numpy as np

from clickloom_models.embedding.bags import (
    DESCRIPTION,
    QUERY,
    TITLE,
    Bags,
    holds,
    may_train,
    prefetch_lists,
    prefetch_rows,
    size_of,
    span,
)
from clickloom_models.embedding.labels import Labels, move_offset, offset_at
from clickloom_models.embedding.lanes import add_scaled, clear, dot, pool, prefetch_row, single
from clickloom_models.embedding.logits import share_of, sigmoid, word_terms
from clickloom_models.embedding.optimizer import Rule, move_scalar, move_vector
from clickloom_models.embedding.state import AD_BIAS, ANY_MATCH, MATCH, QUERY_BIAS, State
from clickloom_models.jit import Array, inline_kernel, kernel

SCALAR_RATE = 0.07
_PREFETCH_IMPRESSIONS = 4
_QUERY_GRADIENT = 3  # the row of `pooled` after the three parts


@inline_kernel
def _find_errors(logits: Array, calibrated: bool, label: float, weight: float) -> None:
    """Replace each part's logit with the loss's derivative by it."""
    if calibrated:
        error = weight * (sigmoid(logits[QUERY] + logits[TITLE] + logits[DESCRIPTION]) - label)
        logits[QUERY] = logits[TITLE] = logits[DESCRIPTION] = error
    else:
        for part in range(TITLE, DESCRIPTION + 1):
            logits[part] = weight * (sigmoid(logits[part]) - label)


@inline_kernel
def _move_matches(vectors: Array, shared: Array, bags: Bags, row: int, error: float) -> None:
    for part in range(TITLE, DESCRIPTION + 1):
        pair, matches = 2 * (part - TITLE), 0
        for word in bags.rows[span(bags, row, QUERY)]:
            if holds(bags, row, part, word):
                move_scalar(vectors[word], MATCH + pair, error, SCALAR_RATE)
                matches += 1
        move_scalar(shared, ANY_MATCH + pair, error * single(matches), SCALAR_RATE)


@inline_kernel
def _train(
    state: State,
    rule: Rule,
    bags: Bags,
    labels: Labels,
    shared: Array,
    pooled: Array,
    errors: Array,
) -> None:
    vectors, duals, owners, calibrated = state.vectors, state.duals, state.words, rule.calibrated
    last = len(bags.spans) - 1
    for row in range(last + 1):
        prefetch_lists(bags, min(row + _PREFETCH_IMPRESSIONS, last))
        ad_words = size_of(bags, row, TITLE) + size_of(bags, row, DESCRIPTION)
        if size_of(bags, row, QUERY) == 0 or ad_words == 0:
            continue
        for part in range(3):
            rows = bags.rows[span(bags, row, part)]
            pool(vectors, rows, share_of(rows, calibrated), pooled, part)
        if not may_train(bags, state.header, owners, row):
            continue
        clicked, position = labels.clicked[row], labels.positions[row]
        errors[QUERY] = offset_at(shared, position) + pooled[QUERY, QUERY_BIAS]
        for part in range(TITLE, DESCRIPTION + 1):
            terms = word_terms(vectors, shared, pooled, bags, row, part)
            errors[part] = dot(pooled, QUERY, pooled, part) + terms
        weight = single(1 if clicked else rule.negative_weight)
        _find_errors(errors, calibrated, single(clicked), weight)
        clear(pooled, _QUERY_GRADIENT)
        for part in range(TITLE, DESCRIPTION + 1):
            add_scaled(pooled, _QUERY_GRADIENT, errors[part], pooled, part, None)
        for part in range(3):
            rows = bags.rows[span(bags, row, part)]
            coming = bags.rows[span(bags, min(row + 1, last), part)]
            source, bias = (_QUERY_GRADIENT, QUERY_BIAS) if part == QUERY else (QUERY, AD_BIAS)
            share, norm = share_of(rows, calibrated), dot(pooled, source, pooled, source)
            gradient = errors[part] * share
            scale = share if part == QUERY else gradient
            for at, word in enumerate(rows):
                # One row at a time: a burst of prefetches stalls until most of them are in.
                prefetch_row(vectors, coming[at] if at < len(coming) else word)
                move_vector(vectors, duals, rule, word, scale, pooled, source, norm)
                if calibrated:
                    move_scalar(vectors[word], bias, gradient, SCALAR_RATE)
            prefetch_rows(vectors, coming[len(rows) :])
        if calibrated:
            _move_matches(vectors, shared, bags, row, errors[QUERY])
            move_offset(shared, position, errors[QUERY])


@kernel
def train_jmv(state: State, rule: Rule, bags: Bags, labels: Labels, shared: Array) -> None:
    pooled = np.empty((4, state.vectors.shape[1]), np.float32)
    _train(state, rule, bags, labels, shared, pooled, np.empty(3, np.float32))
