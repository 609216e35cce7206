"""AdaGrad (Duchi, Hazan and Singer, 2011), with one rate a word or as RDA with one a number.

Values and sums are capped, so nothing overflows however long the stream. The cap on squared
gradients is also a floor on the rate, which keeps old words able to follow a changing market.
"""

from typing import NamedTuple

import numpy as np

from clickloom_models.embedding.lanes import add_scaled, single
from clickloom_models.embedding.state import SQUARES, UPDATES, VECTOR
from clickloom_models.jit import Array, inline_kernel

MAX_VALUE = single(16)
MAX_SQUARES = single(1e4)
DAMPING = single(3)  # added to a vector's squared gradients, so its first steps are not huge


class Rule(NamedTuple):
    """The options, as kernels take them."""

    dimension: int
    learning_rate: float
    l1: float
    negative_weight: float
    calibrated: bool
    window: int
    negatives: int


@inline_kernel
def move_scalar(values: Array, at: int, gradient: float, rate: float) -> None:
    own = single(gradient)
    squares = min(values[at + 1] + own * own, MAX_SQUARES)
    moved = values[at] - single(rate) * own / np.sqrt(squares + single(1))
    values[at], values[at + 1] = min(max(moved, -MAX_VALUE), MAX_VALUE), squares


@inline_kernel
def _move_dual(vector: Array, duals: Array, rule: Rule, scale: float, gradients: Array) -> None:
    """RDA. It shrinks toward the initial vector, because a zero vector gets no gradient."""
    vector[UPDATES] += single(1)  # stops at 2^24
    threshold = single(rule.l1 * vector[UPDATES])
    # Scaled by the dimension, so that a learning rate means the same under both optimizers.
    rate = single(rule.learning_rate / np.sqrt(rule.dimension))
    damping = single(DAMPING / rule.dimension)
    most = single(threshold + MAX_VALUE * np.sqrt(MAX_SQUARES) / rate)
    for number in range(duals.shape[1]):
        gradient = scale * gradients[VECTOR + number]
        sums = min(max(duals[1, number] + gradient, -most), most)
        squares = min(duals[2, number] + gradient * gradient, MAX_SQUARES)
        duals[1, number], duals[2, number] = sums, squares
        shrunk = sums - min(max(sums, -threshold), threshold)
        moved = duals[0, number] - rate * shrunk / np.sqrt(squares + damping)
        vector[VECTOR + number] = min(max(moved, -MAX_VALUE), MAX_VALUE)


@inline_kernel
def move_vector(
    vectors: Array,
    duals: Array,
    rule: Rule,
    row: int,
    scale: float,
    sources: Array,
    source: int,
    norm: float,
) -> None:
    """Step against the gradient `scale * sources[source]`; `norm` is that row's squared length."""
    if duals.shape[2]:
        _move_dual(vectors[row], duals[row], rule, scale, sources[source])
        return
    squares = min(vectors[row, SQUARES] + scale * scale * norm, MAX_SQUARES)
    vectors[row, SQUARES] = squares
    rate = single(-rule.learning_rate) * scale / np.sqrt(squares + DAMPING)
    add_scaled(vectors, row, rate, sources, source, MAX_VALUE)
