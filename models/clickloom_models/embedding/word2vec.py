"""CBOW and skip-gram with negative sampling: equations 4 and 5 of Lee and Hu (2015).

A sentence is an impression's words, shuffled so that query and ad meet within the window, or a
line of a plain corpus as it stands. A word has one vector, whether it predicts or is predicted.
"""

from typing import NamedTuple

import numpy as np

from clickloom_models.embedding.bags import (
    Bags,
    add_scaled,
    clear,
    dot,
    gather_rows,
    pool,
    prefetch_row,
    sigmoid,
    still_owned,
)
from clickloom_models.embedding.optimizer import Rule, move_vector
from clickloom_models.embedding.state import State
from clickloom_models.hashing import mix
from clickloom_models.jit import Array, kernel, step
from clickloom_models.text.tokens import MAX_WORDS

_NOISE_SIZE = 1 << 18  # at most; the table is drawn afresh for each batch
_CENTRE, _GRADIENT = 0, 1  # the rows of `scratch`


class Sampling(NamedTuple):
    noise: Array  # int32: rows, each as often as its count^0.75 warrants
    seed: int
    shuffle: bool
    skipgram: bool


def noise_rows(counts: Array, seed: int) -> Array:
    """Systematic sampling from a random phase, so even the rarest word has its exact chance."""
    weights = np.cumsum(counts**0.75)
    size = min(_NOISE_SIZE, 16 * len(counts))
    points = (np.arange(size) + np.random.default_rng(seed).random()) * (weights[-1] / size)
    return np.searchsorted(weights[:-1], points, side="right").astype(np.int32)


@step
def draw(seed: int, number: int, below: int) -> int:
    """The stream's `number`th whole number under `below`."""
    bits = mix(np.uint64(seed) + np.uint64(number) * np.uint64(0x9E3779B97F4A7C15))
    return int(np.int64((bits >> np.uint64(32)) * np.uint64(below) >> np.uint64(32)))


@step
def _learn_word(
    vectors: Array,
    duals: Array,
    rule: Rule,
    inputs: Array,
    targets: Array,
    true: int,
    scratch: Array,
) -> None:
    """The mean of `inputs` predicts the first `true` of `targets`, and not the rest."""
    pool(vectors, inputs, 1 / len(inputs), scratch, _CENTRE)
    clear(scratch, _GRADIENT)
    norm = dot(scratch, _CENTRE, scratch, _CENTRE)
    for at in range(len(targets)):
        error = sigmoid(dot(scratch, _CENTRE, vectors, targets[at])) - (at < true)
        add_scaled(scratch, _GRADIENT, error, vectors, targets[at])
        move_vector(vectors, duals, rule, targets[at], error, scratch[_CENTRE], norm)
    norm = dot(scratch, _GRADIENT, scratch, _GRADIENT)
    for row in inputs:
        move_vector(vectors, duals, rule, row, 1 / len(inputs), scratch[_GRADIENT], norm)


@kernel
def train_word2vec(state: State, rule: Rule, bags: Bags, sampling: Sampling) -> None:
    sentence = np.empty(3 * MAX_WORDS, np.int32)
    # The centre word, its context and the negatives, so that either method's parts are slices.
    words = np.empty(1 + 2 * rule.window + rule.negatives, np.int32)
    scratch = np.empty((2, state.vectors.shape[1]), np.float32)
    vectors, duals = state.vectors, state.duals
    noise, seed, skipgram, drawn = sampling.noise, sampling.seed, sampling.skipgram, 0
    for row in range(len(bags.spans)):
        size = gather_rows(bags, row, sentence)
        if size < 2 or not still_owned(bags, state.words, row):
            continue
        for at in range(1, size if sampling.shuffle else 0):
            other = draw(seed, drawn, at + 1)
            sentence[at], sentence[other], drawn = sentence[other], sentence[at], drawn + 1
        for centre in range(size):
            reach = 1 + draw(seed, drawn, rule.window)
            first, last = max(centre - reach, 0), min(centre + reach + 1, size)
            split = 1 if skipgram else last - first - 1
            words[0 if skipgram else split] = sentence[centre]
            for at in range(last - first - 1):
                words[at + skipgram] = sentence[first + at + (first + at >= centre)]
            count = last - first
            for negative in range(rule.negatives):
                words[count] = noise[draw(seed, drawn + 1 + negative, len(noise))]
                prefetch_row(vectors, words[count])
                count += words[count] != sentence[centre]
            drawn += 1 + rule.negatives
            true = last - first - split
            _learn_word(vectors, duals, rule, words[:split], words[split:count], true, scratch)
