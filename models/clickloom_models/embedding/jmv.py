"""Joint mean vectors: equations 9 and 10 of Lee and Hu (2015)."""

import numpy as np

from clickloom_models.embedding.bags import (
    DESCRIPTION,
    QUERY,
    TITLE,
    Bags,
    add_scaled,
    clear,
    dot,
    mean_row,
    prefetch_rows,
    sigmoid,
    still_owned,
)
from clickloom_models.embedding.labels import Labels, move_offset, offset_at
from clickloom_models.embedding.optimizer import Rule, move_scalar, move_vector
from clickloom_models.embedding.state import AD_BIAS, QUERY_BIAS, State
from clickloom_models.jit import Array, kernel, step

_QUERY_GRADIENT = 3  # the row of `means` after the three parts


@step
def _move_words(
    state: State,
    rule: Rule,
    rows: Array,
    scale: float,
    means: Array,
    at: int,
    bias: int,
    error: float,
) -> None:
    """Share a mean vector's gradient, `scale * means[at]`, and its bias's among its words."""
    norm, share = dot(means, at, means, at), 1 / len(rows)
    for row in rows:
        move_vector(state, rule, row, scale * share, means, at, norm)
        if rule.offsets:
            move_scalar(state.vectors[row], bias, error * share, rule.knobs[0], rule.knobs[1])


@step
def _learn(
    state: State, rule: Rule, bags: Bags, labels: Labels, row: int, shared: Array, means: Array
) -> None:
    spans, clicked, position = bags.spans[row], labels.clicked[row], labels.positions[row]
    for part in range(3):
        mean_row(state.vectors, bags.rows, spans[part, 0], spans[part, 1], means, part)
    weight = 1.0 if clicked else rule.negative_weight
    base = offset_at(shared, position) + means[QUERY, QUERY_BIAS]
    clear(means, _QUERY_GRADIENT)
    errors = 0.0
    for part in range(TITLE, DESCRIPTION + 1):
        rows = bags.rows[spans[part, 0] : spans[part, 1]]
        if len(rows):
            logit = base + means[part, AD_BIAS] + dot(means, QUERY, means, part)
            error = weight * (sigmoid(logit) - clicked)
            errors += error
            add_scaled(means, _QUERY_GRADIENT, error, means, part)
            _move_words(state, rule, rows, error, means, QUERY, AD_BIAS, error)
    rows = bags.rows[spans[QUERY, 0] : spans[QUERY, 1]]
    _move_words(state, rule, rows, 1.0, means, _QUERY_GRADIENT, QUERY_BIAS, errors)
    if rule.offsets:
        move_offset(shared, position, errors)


@kernel
def train_jmv(state: State, rule: Rule, bags: Bags, labels: Labels, shared: Array) -> None:
    means = np.empty((4, state.vectors.shape[1]), np.float32)
    for row in range(len(bags.spans)):
        prefetch_rows(bags, state.vectors, row + 1)
        if bags.spans[row, QUERY, 0] < bags.spans[row, QUERY, 1] and still_owned(
            bags, state.words, row
        ):
            _learn(state, rule, bags, labels, row, shared, means)
