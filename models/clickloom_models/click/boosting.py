"""Newton boosting of trees over codes, on what a model has left unexplained.

scikit-learn's histogram boosting cannot start from given log odds, and would bin the codes again.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from clickloom_models.click.bins import CODES
from clickloom_models.click.forest import NO_SPLIT, Forest
from clickloom_models.jit import Array, kernel

_LEARNING_RATE = 0.15
_LEAF_L2 = 100.0
_COLUMN_SHARE = 0.25  # Drawn afresh for each level of each tree.
_PATIENCE = 15  # Trees with no gain on the held-out rows.


class Rows(NamedTuple):
    codes: Array  # uint8 [column, row]
    clicked: Array
    weights: Array
    logits: Array  # Boosting adds to them.

    def slopes(self) -> tuple[Array, Array]:
        """The gradient and curvature of each row's log likelihood."""
        chances = expit(self.logits)
        return self.weights * (self.clicked - chances), self.weights * chances * (1 - chances)

    def loss(self) -> float:
        return float(self.weights @ (np.logaddexp(0, self.logits) - self.clicked * self.logits))


@kernel
def _split_level(
    codes: Array, columns: Array, slopes: Array, nodes: Array, first: int, splits: Array
) -> None:
    """Give nodes `first` to `2 * first` their best (column, threshold), and send the rows down.

    `slopes` is float32 [row, (gradient, curvature)].
    """
    gains = np.zeros(2 * first)
    for column in columns:
        sums, own = np.zeros((2 * first, CODES, 2), np.float32), codes[column]
        for row in range(len(nodes)):
            sums[nodes[row], own[row], 0] += slopes[row, 0]
            sums[nodes[row], own[row], 1] += slopes[row, 1]
        for node in range(first, 2 * first):
            gradient = curvature = left_gradient = left_curvature = 0.0
            for code in range(CODES):
                gradient += sums[node, code, 0]
                curvature += sums[node, code, 1]
            whole = gradient**2 / (curvature + _LEAF_L2) + 1e-9
            for code in range(CODES - 1):
                if sums[node, code, 1] > 0:
                    left_gradient += sums[node, code, 0]
                    left_curvature += sums[node, code, 1]
                    gain = left_gradient**2 / (left_curvature + _LEAF_L2) - whole
                    right_curvature = curvature - left_curvature
                    gain += (gradient - left_gradient) ** 2 / (right_curvature + _LEAF_L2)
                    if gain > gains[node]:
                        gains[node], splits[node, 0], splits[node, 1] = gain, column, code
    for row in range(len(nodes)):
        node = nodes[row]
        nodes[row] = 2 * node + (codes[splits[node, 0], row] > splits[node, 1])


def boost(grown: Rows, held: Rows, columns: Array, trees: int, depth: int) -> tuple[Forest, Array]:
    """As many of `trees` as lower the held-out loss, and their values, float32 [tree, leaf].

    The held-out codes end with a spare column.
    """
    random = np.random.default_rng(0)
    features = np.zeros((trees, 1 << depth), np.uint32)
    thresholds = np.zeros((trees, 1 << depth), np.uint8)
    values = np.zeros((trees, CODES), np.float32)
    drawn = max(round(len(columns) * _COLUMN_SHARE), min(len(columns), 16))
    losses = [held.loss()]
    for tree in range(trees):
        gradients, curvatures = grown.slopes()
        slopes = np.stack([gradients, curvatures], axis=1, dtype=np.float32)
        nodes, splits = np.ones(len(slopes), np.uint8), np.tile([0, NO_SPLIT], (1 << depth, 1))
        for level in range(depth):
            tried = random.choice(columns, drawn, replace=False)
            _split_level(grown.codes, tried, slopes, nodes, 1 << level, splits)
        features[tree], thresholds[tree] = splits.T
        values[tree] = _LEARNING_RATE * np.bincount(nodes, gradients, CODES)
        values[tree] /= np.bincount(nodes, curvatures, CODES) + _LEAF_L2
        grown.logits[:] += values[tree].take(nodes)

        newest = Forest(features[tree : tree + 1], thresholds[tree : tree + 1], depth)
        newest.encode(held.codes, len(held.codes) - 1)
        held.logits[:] += values[tree].take(held.codes[-1])
        losses.append(held.loss())
        if len(losses) - np.argmin(losses) > _PATIENCE:
            break
    kept = int(np.argmin(losses))
    return Forest(features[:kept], thresholds[:kept], depth), values[:kept]
