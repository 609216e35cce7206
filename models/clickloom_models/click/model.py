"""A fitted click model: everything that one published version holds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickloom_models.click.affinity import NAME, Affinity
from clickloom_models.click.archive import read_archive, write_archive
from clickloom_models.click.encoder import BLOCK_ROWS, Encoder, blocks
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array, kernel

_MARGIN = 1e-7  # How near a prediction may come to 0 or 1.


@kernel
def log_odds(codes: Array, weights: Array, bias: float) -> Array:
    totals = np.empty(codes.shape[1], np.float64)
    for row in range(len(totals)):
        totals[row] = bias
    for column in range(len(codes)):
        own, weight = codes[column], weights[column]
        for row in range(len(totals)):
            totals[row] += weight[own[row]]
    return totals


@kernel
def _to_probabilities(totals: Array, positions: Array, examination: Array) -> None:
    for row in range(len(totals)):
        seen = examination[min(max(positions[row], 1), len(examination)) - 1]
        totals[row] = min(max(seen / (1 + np.exp(-totals[row])), _MARGIN), 1 - _MARGIN)


@dataclass(frozen=True, slots=True)
class Explanation:
    """`base` plus a row's contributions is the log odds of its prediction."""

    names: tuple[str, ...]
    contributions: Array  # float64 [name, row], against the average training row
    base: float


@dataclass(frozen=True, slots=True)
class ClickModel:
    encoder: Encoder
    weights: Array  # float32 [column, code], calibrated
    bias: float
    means: Array  # float64 [column]: its mean weight over the training rows
    affinity: Affinity
    examination: Array  # float64 [position - 1], relative to the top; the last covers the rest
    l1: float  # As chosen on the newest rows.
    learning_rate: float

    def predict(self, rows: FeatureRows) -> Array:
        """float64 [row]: the probability of a click at each row's position."""
        if len(rows) > BLOCK_ROWS:
            return np.concatenate([self.predict(rows.take(block)) for block in blocks(len(rows))])
        totals = log_odds(self.encoder.encode(rows), self.weights, self.bias)
        self.affinity.add(rows, totals)
        _to_probabilities(totals, rows.positions, self.examination)
        return totals

    def explain(self, rows: FeatureRows) -> Explanation:
        """What each feature adds. A conjunction or leaf is shared evenly among its features."""
        encoder = self.encoder
        names = tuple(dict.fromkeys((*encoder.names, "position", NAME)))
        codes = encoder.encode(rows)
        added = np.take_along_axis(self.weights, codes, axis=1) - self.means[:, None]
        shares = np.zeros((len(names), len(rows)))
        shares[: encoder.first_pair] = added[: encoder.first_pair]
        for column, pair in enumerate(encoder.conjunctions.pairs, encoder.first_pair):
            np.add.at(shares, pair, added[column] / 2)
        for tree, column in enumerate(range(encoder.first_tree, len(codes))):
            for leaf in np.unique(codes[column]):
                path, reached = encoder.forest.path(tree, int(leaf)), codes[column] == leaf
                for feature in path:
                    shares[feature, reached] += added[column, reached] / len(path)
        base = self.bias + float(self.means.sum())
        self.affinity.add(rows, shares[-1])
        predicted = self.predict(rows)
        examined = np.log(predicted / (1 - predicted)) - base - added.sum(axis=0) - shares[-1]
        shares[names.index("position")] += examined
        return Explanation(names, shares, base)

    def save(self, path: Path) -> None:
        write_archive(path, self)

    @classmethod
    def load(cls, path: Path) -> ClickModel:
        return read_archive(path, cls)
