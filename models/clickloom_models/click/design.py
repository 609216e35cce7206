"""The matrix that the L1 logistic is fitted to, and the choice of its columns."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from clickloom_models.click.encoder import blocks
from clickloom_models.click.ftrl import fit_ftrl
from clickloom_models.click.trend import sum_by_code
from clickloom_models.jit import Array

_ROW_VISITS, _MOST_PASSES = 1_000_000, 3  # Smaller data gets more passes, up to this many.


def select(codes: Array, clicked: Array) -> Array:
    """The columns whose click rates differ between codes by more than chance gives on average."""
    shown, clicks = sum_by_code(codes, np.ones_like(clicked)), sum_by_code(codes, clicked)
    rate = (clicked.sum() + 0.5) / (len(clicked) + 1)
    deviations = (clicks - rate * shown) ** 2 / (np.maximum(shown, 1) * rate * (1 - rate))
    return np.flatnonzero(deviations.sum(axis=1) > np.maximum((shown > 0).sum(axis=1) - 1, 1))


@dataclass(frozen=True, slots=True)
class Design:
    matrix: Array  # uint8 [row, term]
    columns: Array  # Of the codes, for each term.
    clicked: Array
    weights: Array

    @classmethod
    def of(cls, codes: Array, columns: Array, clicked: Array, weights: Array) -> Self:
        matrix = np.empty((len(clicked), len(columns)), np.uint8)
        for block in blocks(len(clicked)):
            matrix[block] = codes[columns, block].T
        return cls(matrix, columns, clicked, weights)

    def fit(self, start: Array, logits: Array, rate: float, l1: float) -> Array:
        """float32 [column, code]: `start` plus a fit to the first rows. `logits` are `start`'s."""
        rows = len(logits)
        passes = min(max(_ROW_VISITS // rows, 1), _MOST_PASSES)
        arrays = self.matrix[:rows], self.clicked[:rows], self.weights[:rows]
        table = start.copy()
        table[self.columns] += fit_ftrl(
            *arrays, logits.astype(np.float32), rate=rate, l1=l1, passes=passes
        )
        return table
