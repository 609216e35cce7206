"""Conjunctions learned as the leaves of boosted trees.

He et al., "Practical lessons from predicting clicks on ads at Facebook", 2014.
"""

from dataclasses import dataclass

import numpy as np

from clickloom_models.click.bins import CODES
from clickloom_models.jit import Array, kernel

_NO_SPLIT = 255  # No code is above it, so every row goes left.
_LEARNING_RATE = 0.2
_LEAF_L2 = 20.0
_LEAST_LEAF_ROWS = 40


@kernel
def _walk(codes: Array, features: Array, thresholds: Array, depth: int, first: int) -> None:
    for tree in range(len(features)):
        feature, threshold, nodes = features[tree], thresholds[tree], codes[first + tree]
        for row in range(len(nodes)):
            nodes[row] = 1
        for _ in range(depth):
            for row in range(len(nodes)):
                node = nodes[row]
                nodes[row] = 2 * node + (codes[feature[node], row] > threshold[node])


@dataclass(frozen=True, slots=True)
class Forest:
    """Complete trees over codes. The root is node 1, and node n has children 2n and 2n + 1."""

    features: Array  # uint32 [tree, node]: the column of the codes that the node tests
    thresholds: Array  # uint8 [tree, node]: codes above it go right
    depth: int

    def __len__(self) -> int:
        return len(self.features)

    def encode(self, codes: Array, first: int) -> None:
        """Fill a column for each tree with the leaf reached, starting at column `first`."""
        _walk(codes, self.features, self.thresholds, self.depth, first)

    def path(self, tree: int, leaf: int) -> list[int]:
        """The columns tested on the way to a leaf."""
        nodes = (leaf >> level for level in range(1, self.depth + 1))
        return [self.features[tree, n] for n in nodes if self.thresholds[tree, n] != _NO_SPLIT]


def grow_forest(
    codes: Array,
    columns: Array,
    clicked: Array,
    weights: Array,
    samples: list[Array],
    *,
    trees: int,
    depth: int,
) -> tuple[Forest, Array]:
    """Boost `trees` trees on each sample of rows. Also gives leaf values, float32 [tree, code]."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    grown = []
    for sample in samples:
        booster = HistGradientBoostingClassifier(
            learning_rate=_LEARNING_RATE,
            max_iter=trees,
            max_depth=depth,
            max_leaf_nodes=None,
            min_samples_leaf=_LEAST_LEAF_ROWS,
            l2_regularization=_LEAF_L2,
            early_stopping=False,
            random_state=0,
        )
        uneven = weights[sample] if np.ptp(weights[sample]) else None
        booster.fit(codes[np.ix_(columns, sample)].T, clicked[sample], sample_weight=uneven)
        grown += [predictor.nodes for (predictor,) in booster._predictors]

    features = np.zeros((len(grown), 1 << depth), np.uint32)
    thresholds = np.full((len(grown), 1 << depth), _NO_SPLIT, np.uint8)
    values = np.zeros((len(grown), CODES), np.float32)
    for tree, nodes in enumerate(grown):
        pending = [(1, nodes[0])]
        for at, node in pending:
            if node["is_leaf"]:
                values[tree, at << (depth + 1 - at.bit_length())] = node["value"]
            else:
                features[tree, at] = columns[node["feature_idx"]]
                thresholds[tree, at] = int(node["num_threshold"])
                pending += [(2 * at, nodes[node["left"]]), (2 * at + 1, nodes[node["right"]])]
    return Forest(features, thresholds, depth), values
