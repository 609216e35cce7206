"""Quantization: numbers and categories become one-byte codes, with 0 for missing."""

from dataclasses import dataclass

import numpy as np

from clickloom_models.click.options import MAX_BINS
from clickloom_models.click.sources import locate
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array, kernel

CODES = 256
_RARE = 1  # The code shared by all rare categories.
_LEAST_CATEGORY_ROWS = 5
_LLOYD_ROUNDS = 10


@kernel
def _quantize(numbers: Array, columns: Array, edges: Array, codes: Array) -> None:
    for feature in range(len(columns)):
        values, own, out = numbers[columns[feature]], edges[feature], codes[feature]
        for row in range(len(values)):
            value = values[row]
            # A search with no branch to mispredict. NaN is above no edge, not even the first.
            code = 32 * (value > own[32])
            code += 16 * (value > own[np.uint64(code + 16)])
            code += 8 * (value > own[np.uint64(code + 8)])
            code += 4 * (value > own[np.uint64(code + 4)])
            code += 2 * (value > own[np.uint64(code + 2)])
            code += value > own[np.uint64(code + 1)]
            out[row] = code + (value > own[0])


@kernel
def _categorize(hashes: Array, found: Array, known: Array, ranks: Array, codes: Array) -> None:
    for field in range(len(found)):
        for row in range(codes.shape[1]):
            value = hashes[found[field], row] if found[field] >= 0 else np.uint64(0)
            at = 0
            for shift in range(7, -1, -1):
                at += (known[field, at + (1 << shift)] <= value) << shift
            codes[field, row] = ranks[field, at] if known[field, at] == value else _RARE


@dataclass(frozen=True, slots=True)
class Bins:
    names: tuple[str, ...]
    columns: Array  # int64 [feature], of the numbers
    edges: Array  # float32 [feature, MAX_BINS]: each bin's lower bound, padded with infinity

    def encode(self, numbers: Array, codes: Array) -> None:
        _quantize(numbers, self.columns, self.edges, codes)


@dataclass(frozen=True, slots=True)
class Categories:
    names: tuple[str, ...]
    known: Array  # uint64 [field, CODES], sorted
    ranks: Array  # uint8 [field, CODES]: their codes, the commonest first

    def encode(self, rows: FeatureRows, codes: Array) -> None:
        _categorize(rows.hashes, locate(self.names, rows.fields), self.known, self.ranks, codes)


def fit_bins(numbers: Array, names: tuple[str, ...], counts: dict[str, int]) -> Bins:
    """Bins for the features in `counts`, at most that many each. Constants are left out."""
    fitted = {}
    for name, count in counts.items():
        values = numbers[names.index(name)]
        present = np.sort(values[np.isfinite(values)]).astype(np.float64)
        if len(present) and (len(present) < len(values) or present[0] < present[-1]):
            fitted[name] = _edges(present, count, logged=not is_similarity(name))
    edges = np.full((len(fitted), MAX_BINS), np.inf, np.float32)
    edges[:, 0] = -np.inf
    for own, inner in zip(edges, fitted.values(), strict=True):
        own[1 : 1 + len(inner)] = inner
    return Bins(tuple(fitted), locate(tuple(fitted), names), edges)


def is_similarity(name: str) -> bool:
    return name.startswith(("cosine_", "sigmoid_"))


def _distinct(ordered: Array) -> Array:
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def _edges(values: Array, count: int, *, logged: bool) -> Array:
    """The bounds between the k-means clusters of sorted values."""
    distinct = _distinct(values)
    if len(distinct) <= count:
        return (distinct[1:] + distinct[:-1]) / 2
    if not logged:
        return _k_means_bounds(values, count)
    # arcsinh is a logarithm that also takes zero and negative values.
    unit = np.quantile(np.abs(values[values != 0]), 0.05)
    return np.sinh(_k_means_bounds(np.arcsinh(values / unit), count)) * unit


def _k_means_bounds(values: Array, count: int) -> Array:
    """Lloyd's algorithm on a line, where a cluster is a run of the sorted values."""
    sums = np.append(0, np.cumsum(values))
    distinct = _distinct(values)
    centres = distinct[(2 * np.arange(count) + 1) * len(distinct) // (2 * count)]
    for _ in range(_LLOYD_ROUNDS):
        inner = np.searchsorted(values, (centres[1:] + centres[:-1]) / 2)
        cuts = np.concatenate([[0], inner, [len(values)]])
        sizes = np.diff(cuts)
        centres = np.diff(sums[cuts])[sizes > 0] / sizes[sizes > 0]
    return (centres[1:] + centres[:-1]) / 2


def fit_categories(sample: FeatureRows, fields: tuple[str, ...]) -> Categories:
    """Codes for each field's commonest values. Constant fields are left out."""
    fields = tuple(name for name in fields if np.ptp(sample.hashes[sample.fields.index(name)]))
    known = np.zeros((len(fields), CODES), np.uint64)
    ranks = np.zeros((len(fields), CODES), np.uint8)
    for field, name in enumerate(fields):
        hashes = sample.hashes[sample.fields.index(name)]
        values, counts = np.unique(hashes[hashes != 0], return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[: CODES - 2]
        values = values[commonest[counts[commonest] >= _LEAST_CATEGORY_ROWS]]
        order = np.argsort(values)
        known[field, CODES - len(values) :] = values[order]
        ranks[field, CODES - len(values) :] = order + 2
    return Categories(fields, known, ranks)
