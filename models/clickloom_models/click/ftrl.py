"""L1 logistic regression on indicator features, by FTRL-Proximal with averaged weights.

McMahan et al., "Ad click prediction: a view from the trenches", 2013, algorithm 1. The weights move
after each small batch of rows, so that a row costs only additions.
"""

import numpy as np

from clickloom_models.click.bins import CODES
from clickloom_models.jit import Array, inline_kernel, kernel, prefetch

_BETA = np.float32(1)
_STAGES = 32  # Training runs in stages. The weights after each of the later half are averaged.
_RUN = 4  # Neighbouring rows that are shuffled as one, and scored side by side.
_PREFETCH_RUNS, _MOST_RUNS = 3, 64


@kernel
def _highest_codes(design: Array) -> Array:
    most = np.zeros(design.shape[1], np.uint8)
    for row in range(len(design)):
        for term in range(len(most)):
            most[term] = max(most[term], design[row, term])
    return most


@inline_kernel
def _add_run(
    rows: tuple[Array, ...], first: int, upcoming: int, starts: Array, w: Array, sums: Array
) -> None:
    """Add to each weight's sum of gradients, and to the imaginary part their squares."""
    design, clicked, weights, offsets = rows
    last, one = len(design) - 1, np.float32(1)
    a, b = design[first], design[min(first + 1, last)]
    c, d = design[min(first + 2, last)], design[min(first + 3, last)]
    sum_a = sum_b = sum_c = sum_d = np.float32(0)
    for term in range(len(starts)):
        # This also keeps the compiler from using gather instructions, which are slower here.
        prefetch(design, upcoming * len(starts) + _RUN * term)
        start = starts[term]
        sum_a += w[start + a[term]]
        sum_b += w[start + b[term]]
        sum_c += w[start + c[term]]
        sum_d += w[start + d[term]]
    for row in range(first, min(first + _RUN, last + 1)):
        logit, codes = offsets[row] + (sum_a, sum_b, sum_c, sum_d)[row - first], design[row]
        gradient = weights[row] * (one / (one + np.exp(-logit)) - clicked[row])
        both = np.complex64(complex(gradient, gradient * gradient))
        for term in range(len(starts)):
            sums[starts[term] + codes[term]] += both


@inline_kernel
def _move(state: Array, sums: Array, rate: np.float32, l1: np.float32) -> None:
    """Take a batch's sums, float32 [weight * (gradients, squares)], and clear them."""
    z, root, w = state[0], state[1], state[2]
    zero, per_rate = np.float32(0), np.float32(1) / rate
    for at in range(len(w)):
        grown = np.sqrt(root[at] * root[at] + sums[2 * at + 1])
        z[at] += sums[2 * at] - (grown - root[at]) * per_rate * w[at]
        root[at] = grown
    for at in range(len(w)):
        shrunk = max(z[at] - l1, zero) + min(z[at] + l1, zero)
        w[at] = -rate * shrunk / (_BETA + root[at])
    for at in range(len(sums)):
        sums[at] = 0


@kernel
def _learn(
    rows: tuple[Array, ...],
    runs: Array,
    seen: int,
    starts: Array,
    state: Array,
    rate: np.float32,
    l1: np.float32,
) -> None:
    w, sums = state[2], np.zeros(state.shape[1], np.complex64)
    first, terms, parts = 0, len(starts), sums.view(np.float32)
    while first < len(runs):
        # Steps shrink with the root of the rows seen. A larger batch of them could overshoot.
        safe = np.sqrt(_RUN * (seen + first)) / (_RUN * terms * rate + 1e-9)
        stop = min(first + 1 + int(min(safe, _MOST_RUNS)), len(runs))
        for at in range(first, stop):
            upcoming = runs[min(at + _PREFETCH_RUNS, len(runs) - 1)]
            prefetch(rows[1], upcoming)
            prefetch(rows[2], upcoming)
            prefetch(rows[3], upcoming)
            _add_run(rows, runs[at], upcoming, starts, w, sums)
        _move(state, parts, rate, l1)
        first = stop


def fit_ftrl(
    design: Array,
    clicked: Array,
    weights: Array,
    offsets: Array,
    *,
    rate: float,
    l1: float,
    passes: int,
) -> Array:
    """float32 [term, code], for a design of uint8 [row, term] and three float32 [row].

    A row's log odds are its offset plus the weight of its code in each term. `l1` weighs against
    the summed loss, as 1 / C does in scikit-learn.
    """
    random = np.random.default_rng(0)
    runs = np.arange(0, len(design), _RUN)
    order = np.concatenate([random.permutation(runs) for _ in range(passes)])
    # Weights for the codes in use only, side by side, so that they all stay in the cache.
    sizes = _highest_codes(design).astype(np.uint64) + 1
    starts = np.cumsum(sizes) - sizes
    state, total = np.zeros((3, sizes.sum()), np.float32), np.zeros(sizes.sum(), np.float32)
    rows, seen = (design, clicked, weights, offsets), 0
    for done, stage in enumerate(np.array_split(order, _STAGES), 1):
        # The penalty grows with the rows seen, so that every stage has the same optimum.
        penalty = np.float32(l1 * passes * done / _STAGES)
        _learn(rows, stage, seen, starts, state, np.float32(rate), penalty)
        seen += len(stage)
        if done > _STAGES // 2:
            total += state[2]
    table = np.zeros((len(sizes), CODES), np.float32)
    table[np.arange(CODES) < sizes[:, None]] = total / (_STAGES // 2)
    return table
