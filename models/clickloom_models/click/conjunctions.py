"""Conjunctions: the cross product of two features' bins."""

from dataclasses import dataclass

import numpy as np

from clickloom_models.click.bins import CODES
from clickloom_models.jit import Array, kernel

LEVELS = 10  # Neighbouring bins merge into this many, missing included, so that no pair is rare.


@kernel
def _cross(codes: Array, pairs: Array, levels: Array, first: int) -> None:
    for pair in range(len(pairs)):
        left, right, out = codes[pairs[pair, 0]], codes[pairs[pair, 1]], codes[first + pair]
        for row in range(len(out)):
            out[row] = levels[pair, 0, left[row]] * LEVELS + levels[pair, 1, right[row]]


@dataclass(frozen=True, slots=True)
class Conjunctions:
    pairs: Array  # int64 [pair, 2], columns of the codes
    levels: Array  # uint8 [pair, 2, CODES]

    def encode(self, codes: Array, first: int) -> None:
        """Fill a column for each pair, starting at column `first`."""
        _cross(codes, self.pairs, self.levels, first)


def fit_conjunctions(codes: Array, pairs: list[tuple[int, int]]) -> Conjunctions:
    levels = [[_levels(codes[column]) for column in pair] for pair in pairs]
    return Conjunctions(
        np.array(pairs, np.int64).reshape(-1, 2), np.array(levels, np.uint8).reshape(-1, 2, CODES)
    )


def _levels(codes: Array) -> Array:
    counts = np.bincount(codes, minlength=CODES)
    if not counts[LEVELS:].any():
        return np.minimum(np.arange(CODES), LEVELS - 1)
    present = counts[1:]
    middles = (np.cumsum(present) - present / 2) / present.sum()
    return np.append(0, np.minimum(1 + (middles * (LEVELS - 1)).astype(int), LEVELS - 1))
