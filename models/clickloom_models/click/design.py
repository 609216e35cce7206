"""The matrix that the logistic is fitted to: selected columns, and leaves free of overfitting.

A tree's leaves fit its own rows too well for a logistic to weigh them there. So two forests grow
on alternate stretches of the rows, each row is fitted with the leaves of the forest that never
saw it, and a prediction takes half from each.
"""

from dataclasses import dataclass

import numpy as np

from clickloom_models.click.bins import CODES
from clickloom_models.click.encoder import Encoder, blocks
from clickloom_models.click.fit_encoder import sample_of
from clickloom_models.click.forest import Forest, grow_forest
from clickloom_models.click.ftrl import fit_ftrl
from clickloom_models.click.options import ModelOptions
from clickloom_models.click.sources import CLOCK
from clickloom_models.jit import Array, kernel

_STRETCHES = 64
_LEAST_FOREST_CLICKS = 50
_ROW_VISITS = 1_000_000  # Fewer rows than this are passed over again,
_MOST_PASSES = 3  # up to this many times.


@kernel
def tally(codes: Array, amounts: Array) -> Array:
    """float64 [column, code]: the amounts of the first rows, summed by code."""
    totals = np.zeros((len(codes), CODES), np.float64)
    for column in range(len(codes)):
        own, total = codes[column], totals[column]
        for row in range(len(amounts)):
            total[own[row]] += amounts[row]
    return totals


def select(codes: Array, clicked: Array) -> Array:
    """The columns whose click rates differ between codes by more than chance gives on average."""
    shown, clicks = tally(codes, np.ones_like(clicked)), tally(codes, clicked)
    rate = (clicked.sum() + 0.5) / (len(clicked) + 1)
    deviations = (clicks - rate * shown) ** 2 / (np.maximum(shown, 1) * rate * (1 - rate))
    return np.flatnonzero(deviations.sum(axis=1) > np.maximum((shown > 0).sum(axis=1) - 1, 1))


def _folds(rows: int) -> Array:
    return np.arange(rows) * _STRETCHES // rows % 2


def grow_forests(
    encoder: Encoder,
    codes: Array,
    clicked: Array,
    weights: Array,
    early: int,
    options: ModelOptions,
) -> tuple[Forest, Array]:
    """Both forests as one, and their leaf values, grown on the first `early` rows."""
    folds = _folds(len(clicked))[:early]
    samples = [sample_of(np.flatnonzero(folds == fold), options.tree_rows) for fold in (0, 1)]
    # In a short log, the clock would let a tree single out one stretch of the past.
    columns = np.flatnonzero([name not in CLOCK for name in encoder.names])
    rarer = min(min(clicked[rows].sum(), (1 - clicked[rows]).sum()) for rows in samples)
    if not options.trees or not len(columns) or rarer < _LEAST_FOREST_CLICKS:
        samples = []
    return grow_forest(
        codes, columns, clicked, weights, samples, trees=options.trees, depth=options.tree_depth
    )


@dataclass(frozen=True, slots=True)
class Design:
    matrix: Array  # uint8 [row, term]: the selected columns, then a term for each pair of trees
    clicked: Array
    weights: Array
    offsets: Array  # float32 [row]: the log odds that fitting starts from
    base: float  # The part of the offsets that every row has.
    selected: Array
    first_tree: int
    leaves: int  # Of one tree. The first forest's are coded from 0, the second's from here.
    starts: Array  # float32 [tree, code]: the part of the offsets that each leaf gives

    def fit(self, rows: int, rate: float, l1: float) -> Array:
        """float32 [column, code]: weights for the encoder's columns, from the first rows."""
        passes = min(max(_ROW_VISITS // rows, 1), _MOST_PASSES)
        arrays = (self.matrix, self.clicked, self.weights, self.offsets)
        fitted = fit_ftrl(*(array[:rows] for array in arrays), rate=rate, l1=l1, passes=passes)
        singles, trees = np.split(fitted, [len(self.selected)])
        by_leaf = self.starts.copy()
        first, second = slice(self.leaves), slice(self.leaves, 2 * self.leaves)
        by_leaf[:, second] += np.concatenate([trees[:, first], trees[:, second]])
        weights = np.concatenate([np.zeros((self.first_tree, CODES), np.float32), by_leaf / 2])
        weights[self.selected] = singles
        return weights


def build_design(
    encoder: Encoder, codes: Array, selected: Array, starts: Array, clicked: Array, weights: Array
) -> Design:
    trees, leaves = len(encoder.forest) // 2, 1 << encoder.forest.depth
    base = float(
        np.log(((weights * clicked).sum() + 0.5) / ((weights * (1 - clicked)).sum() + 0.5))
    )
    matrix = np.empty((len(clicked), len(selected) + trees), np.uint8)
    offsets = np.empty(len(clicked), np.float32)
    folds = _folds(len(clicked))
    for block in blocks(len(clicked)):
        reached, use_first = codes[encoder.first_tree :, block], folds[block] == 1
        first, second = reached[:trees], reached[trees:]
        matrix[block, : len(selected)] = codes[selected, block].T
        matrix[block, len(selected) :] = np.where(use_first, first - leaves, second).T
        values = np.take_along_axis(starts, reached, axis=1)
        offsets[block] = base + np.where(use_first, values[:trees], values[trees:]).sum(axis=0)
    return Design(
        matrix, clicked, weights, offsets, base, selected, encoder.first_tree, leaves, starts
    )
