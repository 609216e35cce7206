"""Conjunctions learned as the leaves of boosted trees.

He et al., "Practical lessons from predicting clicks on ads at Facebook", 2014.
"""

from dataclasses import dataclass

from clickloom_models.jit import Array, kernel

NO_SPLIT = 255  # No code is above it, so every row goes left.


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
        return [self.features[tree, n] for n in nodes if self.thresholds[tree, n] != NO_SPLIT]
