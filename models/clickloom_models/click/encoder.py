"""From feature rows to the codes that the logistic weighs. Training and serving share it."""

from dataclasses import dataclass

import numpy as np

from clickloom_models.click.bins import Bins, Categories
from clickloom_models.click.conjunctions import Conjunctions
from clickloom_models.click.forest import Forest
from clickloom_models.click.group_history import GroupHistory
from clickloom_models.click.segments import UCOEC, Segments
from clickloom_models.click.sources import Sources
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array, kernel

BLOCK_ROWS = 1000  # Encoded together, so that their numbers and codes stay in the cache.


def blocks(rows: int) -> list[slice]:
    return [slice(start, start + BLOCK_ROWS) for start in range(0, rows, BLOCK_ROWS)]


@kernel
def _ucoec(numbers: Array, clicks: int, impressions: int, group_ctr: int) -> None:
    for row in range(numbers.shape[1]):
        ctr = numbers[clicks, row] / numbers[impressions, row]
        numbers[group_ctr, row] = ctr / numbers[group_ctr, row]


@dataclass(frozen=True, slots=True)
class Measures:
    """Every number that a row has: those of the sources, then those of the frozen tables."""

    sources: Sources
    segments: Segments
    history: GroupHistory
    user_clicks: int  # A column of the numbers, or -1.

    @property
    def names(self) -> tuple[str, ...]:
        return self.sources.names + self.history.names

    def numbers(self, rows: FeatureRows, past: Array | None = None) -> Array:
        """float32 [name, row]. In training, `past` has the tables' values at each row's time."""
        numbers = self.sources.numbers(rows, len(self.history.names))
        first = len(numbers) - len(self.history.names)
        if past is None:
            self.history.look_up(self.segments.keys(numbers, rows), numbers[first:])
        else:
            numbers[first:] = past
        if UCOEC in self.segments.tables:  # Always the first table.
            _ucoec(numbers, self.user_clicks, self.segments.user_impressions, first)
        return numbers


@dataclass(frozen=True, slots=True)
class Encoder:
    """Its columns are the binned numbers, the categories, the conjunctions, then the trees."""

    measures: Measures
    bins: Bins
    categories: Categories
    conjunctions: Conjunctions
    forest: Forest

    @property
    def names(self) -> tuple[str, ...]:
        """Those of the columns that hold one feature each."""
        return self.bins.names + self.categories.names

    @property
    def first_pair(self) -> int:
        return len(self.bins.names) + len(self.categories.names)

    @property
    def first_tree(self) -> int:
        return self.first_pair + len(self.conjunctions.pairs)

    def encode(self, rows: FeatureRows, past: Array | None = None) -> Array:
        """uint8 [column, row]."""
        first_tree = self.first_tree
        codes = np.empty((first_tree + len(self.forest), len(rows)), np.uint8)
        self.bins.encode(self.measures.numbers(rows, past), codes)
        self.categories.encode(rows, codes[len(self.bins.names) :])
        self.conjunctions.encode(codes, self.first_pair)
        self.forest.encode(codes, first_tree)
        return codes
