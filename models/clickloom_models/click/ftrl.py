"""L1 logistic regression on indicator features, by FTRL-Proximal with averaged weights.

McMahan et al., "Ad click prediction: a view from the trenches", 2013, algorithm 1.
"""

import numpy as np

from clickloom_models.click.bins import CODES
from clickloom_models.jit import Array, kernel, prefetch

_BETA = np.float32(1)
_STRETCHES = 32  # The weights are averaged over the ends of the later half of these.
_ROWS_AHEAD = 4


@kernel
def _learn(
    design: Array,
    clicked: Array,
    weights: Array,
    offsets: Array,
    order: Array,
    state: Array,
    rate: np.float32,
    l1: np.float32,
) -> None:
    # A row's terms share no weight, so they are gathered, updated as vectors, and put back.
    terms = design.shape[1]
    z, root = np.empty(terms, np.float32), np.empty(terms, np.float32)
    w = np.empty(terms, np.float32)
    zero, per_rate = np.float32(0), np.float32(1) / rate
    for step in range(len(order)):
        ahead = order[min(step + _ROWS_AHEAD, len(order) - 1)]
        for term in range(0, terms + 63, 64):
            prefetch(design, ahead * terms + term)
        prefetch(clicked, ahead)
        prefetch(weights, ahead)
        prefetch(offsets, ahead)
        row = order[step]
        codes = design[row]
        for term in range(terms):
            at = np.uint64(2 * (term * CODES + codes[term]))
            z[term], root[term] = state[at], state[at + np.uint64(1)]
        logit = offsets[row]
        for term in range(terms):
            shrunk = max(z[term] - l1, zero) + min(z[term] + l1, zero)
            w[term] = -rate * shrunk / (_BETA + root[term])
            logit += w[term]
        one = np.float32(1)
        gradient = weights[row] * (one / (one + np.exp(-logit)) - clicked[row])
        for term in range(terms):
            grown = np.sqrt(root[term] * root[term] + gradient * gradient)
            z[term] += gradient - (grown - root[term]) * per_rate * w[term]
            root[term] = grown
        for term in range(terms):
            at = np.uint64(2 * (term * CODES + codes[term]))
            state[at], state[at + np.uint64(1)] = z[term], root[term]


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
    order = np.concatenate([random.permutation(len(design)) for _ in range(passes)])
    state = np.zeros(design.shape[1] * CODES * 2, np.float32)
    z, root = state[0::2], state[1::2]
    total = np.zeros(len(z), np.float32)
    for done, stretch in enumerate(np.array_split(order, _STRETCHES), 1):
        # The penalty grows with the loss seen so far, so every stretch aims at one optimum.
        penalty = np.float32(l1 * passes * done / _STRETCHES)
        _learn(design, clicked, weights, offsets, stretch, state, np.float32(rate), penalty)
        if done > _STRETCHES // 2:
            total -= rate * (z - np.clip(z, -penalty, penalty)) / (_BETA + root)
    return total.reshape(-1, CODES) / (_STRETCHES // 2)
