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
    add_scaled,
    clear,
    dot,
    pool,
    prefetch_rows,
    sigmoid,
    still_owned,
)
from clickloom_models.embedding.labels import Labels, move_offset, offset_at
from clickloom_models.embedding.logits import holds, part_logit, share_of, span
from clickloom_models.embedding.optimizer import Rule, move_scalar, move_vector
from clickloom_models.embedding.state import AD_BIAS, ANY_MATCH, MATCH, QUERY_BIAS, State
from clickloom_models.jit import Array, kernel, step

SCALAR_RATE = 0.07
_QUERY_GRADIENT = 3  # the row of `pooled` after the three parts


@step
def _find_errors(logits: Array, calibrated: bool, clicked: bool, weight: float) -> None:
    """Replace each part's logit with the loss's derivative by it."""
    if calibrated:
        error = weight * (sigmoid(logits[QUERY] + logits[TITLE] + logits[DESCRIPTION]) - clicked)
        logits[QUERY] = logits[TITLE] = logits[DESCRIPTION] = error
    else:
        for part in range(TITLE, DESCRIPTION + 1):
            logits[part] = weight * (sigmoid(logits[part]) - clicked)


@step
def _move_scalars(vectors: Array, shared: Array, bags: Bags, row: int, error: float) -> None:
    query_rows = bags.rows[span(bags, row, QUERY)]
    for part in range(3):
        rows = bags.rows[span(bags, row, part)]
        bias, gradient = QUERY_BIAS if part == QUERY else AD_BIAS, error * share_of(rows, True)
        for word in rows:
            move_scalar(vectors[word], bias, gradient, SCALAR_RATE)
        if part != QUERY:
            pair, matches = 2 * (part - TITLE), 0
            for word in query_rows:
                if holds(rows, word):
                    move_scalar(vectors[word], MATCH + pair, error, SCALAR_RATE)
                    matches += 1
            move_scalar(shared, ANY_MATCH + pair, error * matches, SCALAR_RATE)


@step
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
    for row in range(len(bags.spans)):
        prefetch_rows(bags, vectors, row + 1)
        query_rows, ad_words = bags.rows[span(bags, row, QUERY)], 0
        for part in range(3):
            rows = bags.rows[span(bags, row, part)]
            pool(vectors, rows, share_of(rows, calibrated), pooled, part)
            if part != QUERY:
                errors[part] = part_logit(vectors, shared, pooled, part, query_rows, rows)
                ad_words += len(rows)
        if len(query_rows) == 0 or ad_words == 0 or not still_owned(bags, owners, row):
            continue
        clicked, position = labels.clicked[row], labels.positions[row]
        errors[QUERY] = offset_at(shared, position) + pooled[QUERY, QUERY_BIAS]
        _find_errors(errors, calibrated, clicked, 1.0 if clicked else rule.negative_weight)
        clear(pooled, _QUERY_GRADIENT)
        for part in range(TITLE, DESCRIPTION + 1):
            add_scaled(pooled, _QUERY_GRADIENT, errors[part], pooled, part)
        for part in range(3):
            rows = bags.rows[span(bags, row, part)]
            source, error = (_QUERY_GRADIENT, 1.0) if part == QUERY else (QUERY, errors[part])
            scale, norm = error * share_of(rows, calibrated), dot(pooled, source, pooled, source)
            for word in rows:
                move_vector(vectors, duals, rule, word, scale, pooled[source], norm)
        if calibrated:
            _move_scalars(vectors, shared, bags, row, errors[QUERY])
            move_offset(shared, position, errors[QUERY])


@kernel
def train_jmv(state: State, rule: Rule, bags: Bags, labels: Labels, shared: Array) -> None:
    pooled = np.empty((4, state.vectors.shape[1]), np.float32)
    _train(state, rule, bags, labels, shared, pooled, np.empty(3, np.float64))
