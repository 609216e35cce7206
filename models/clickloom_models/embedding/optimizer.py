"""AdaGrad (Duchi, Hazan and Singer, 2011), with one rate a word or as RDA with one a number.

Values and sums are capped, so nothing overflows however long the stream. The cap on squared
gradients is also a floor on the rate, which keeps old words able to follow a changing market.
"""

from typing import NamedTuple

import numpy as np

from clickloom_models.embedding.lanes import LANES, add_product, clamp, load, spread, store
from clickloom_models.embedding.state import SQUARES, UPDATES, VECTOR
from clickloom_models.jit import Array, step

MAX_VALUE = 16.0
MAX_SQUARES = 1e4
DAMPING = 3.0  # added to a vector's squared gradients, so that its first steps are not huge


class Rule(NamedTuple):
    """The options, as kernels take them."""

    dimension: int
    learning_rate: float
    l1: float
    negative_weight: float
    calibrated: bool
    window: int
    negatives: int


@step
def move_scalar(values: Array, at: int, gradient: float, rate: float) -> None:
    squares = min(values[at + 1] + gradient * gradient, MAX_SQUARES)
    moved = values[at] - rate * gradient / np.sqrt(np.float32(squares + 1))
    values[at], values[at + 1] = min(max(moved, -MAX_VALUE), MAX_VALUE), squares


@step
def _move_dual(vector: Array, duals: Array, rule: Rule, scale: float, gradients: Array) -> None:
    """RDA: the vector is a function of its sums, centred on its start, since zero never moves."""
    vector[UPDATES] += np.float32(1)  # stops at 2^24
    threshold = np.float32(rule.l1 * vector[UPDATES])
    # Scaled by the dimension, so that a learning rate means the same under both optimizers.
    rate = np.float32(rule.learning_rate / np.sqrt(rule.dimension))
    damping = np.float32(DAMPING / rule.dimension)
    most = np.float32(threshold + MAX_VALUE * np.sqrt(MAX_SQUARES) / rate)
    limit, factor = np.float32(MAX_VALUE), np.float32(scale)
    for number in range(duals.shape[1]):
        gradient = factor * gradients[VECTOR + number]
        sums = min(max(duals[1, number] + gradient, -most), most)
        squares = min(duals[2, number] + gradient * gradient, np.float32(MAX_SQUARES))
        duals[1, number], duals[2, number] = sums, squares
        shrunk = sums - min(max(sums, -threshold), threshold)
        moved = duals[0, number] - rate * shrunk / np.sqrt(squares + damping)
        vector[VECTOR + number] = min(max(moved, -limit), limit)


@step
def move_vector(
    vectors: Array, duals: Array, rule: Rule, row: int, scale: float, source: Array, norm: float
) -> None:
    """Step against the gradient `scale * source`; `norm` is the squared length of `source`."""
    if duals.shape[2]:
        _move_dual(vectors[row], duals[row], rule, scale, source)
        return
    width = vectors.shape[1]
    squares = min(vectors[row, SQUARES] + scale * scale * norm, MAX_SQUARES)
    vectors[row, SQUARES] = squares
    rate = spread(-rule.learning_rate * scale / np.sqrt(np.float32(squares + DAMPING)))
    for block in range(VECTOR, width, LANES):
        here = row * width + block
        moved = add_product(load(vectors, here), rate, load(source, block))
        store(vectors, here, clamp(moved, spread(-MAX_VALUE), spread(MAX_VALUE)))
