"""CBOW and skip-gram with negative sampling: equations 4 and 5 of Lee and Hu (2015).

A sentence is an impression's words, shuffled so that query and ad meet within the window, or a
line of a plain corpus as it stands. A word has one vector, whether it predicts or is predicted.
"""

from typing import NamedTuple

import numpy as np

from clickloom_models.embedding.bags import Bags, gather_rows, may_train, prefetch_rows
from clickloom_models.embedding.lanes import add_scaled, clear, dot, pool, prefetch_row, single
from clickloom_models.embedding.logits import share_of, sigmoid
from clickloom_models.embedding.optimizer import Rule, move_vector
from clickloom_models.embedding.state import State
from clickloom_models.hashing import mix
from clickloom_models.jit import Array, inline_kernel, kernel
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


@inline_kernel
def draw(seed: int, number: int, below: int) -> int:
    """The seed's `number`th random integer in `range(below)`."""
    bits = mix(np.uint64(seed) + np.uint64(number) * np.uint64(0x9E3779B97F4A7C15))
    return int(np.int64((bits >> np.uint64(32)) * np.uint64(below) >> np.uint64(32)))


@inline_kernel
def _learn_word(
    vectors: Array,
    duals: Array,
    rule: Rule,
    inputs: Array,
    targets: Array,
    true: int,
    coming: Array,
    scratch: Array,
    errors: Array,
) -> None:
    """The mean of `inputs` predicts the first `true` of `targets`, and not the rest.

    Meanwhile the `coming` rows are fetched.
    """
    share = share_of(inputs, False)
    pool(vectors, inputs, share, scratch, _CENTRE)
    clear(scratch, _GRADIENT)
    norm = dot(scratch, _CENTRE, scratch, _CENTRE)
    # Separate loops, so that no target waits for the one before it.
    for at in range(len(targets)):
        errors[at] = dot(scratch, _CENTRE, vectors, targets[at])
    for at in range(len(targets)):
        errors[at] = sigmoid(errors[at]) - single(at < true)
    for at in range(len(targets)):
        prefetch_row(vectors, coming[min(at, len(coming) - 1)])
        add_scaled(scratch, _GRADIENT, errors[at], vectors, targets[at], None)
        move_vector(vectors, duals, rule, targets[at], errors[at], scratch, _CENTRE, norm)
    norm = dot(scratch, _GRADIENT, scratch, _GRADIENT)
    for row in inputs:
        move_vector(vectors, duals, rule, row, share, scratch, _GRADIENT, norm)


@inline_kernel
def _draw_for(sentence: Array, sampling: Sampling, window: int, drawn: int, draws: Array) -> int:
    """Shuffle, then give each word a row of `draws`: its window size, and its negatives."""
    noise, seed = sampling.noise, sampling.seed
    for at in range(1, len(sentence) if sampling.shuffle else 0):
        other = draw(seed, drawn, at + 1)
        sentence[at], sentence[other], drawn = sentence[other], sentence[at], drawn + 1
    for centre in range(len(sentence)):
        draws[centre, 0] = 1 + draw(seed, drawn, window)
        for negative in range(1, draws.shape[1]):
            draws[centre, negative] = noise[draw(seed, drawn + negative, len(noise))]
        drawn += draws.shape[1]
    return drawn


@inline_kernel
def _learn_sentence(
    state: State,
    rule: Rule,
    skipgram: bool,
    sentence: Array,
    draws: Array,
    words: Array,
    scratch: Array,
    errors: Array,
) -> None:
    vectors, size = state.vectors, len(sentence)
    for centre in range(size):
        reach = int(np.int64(draws[centre, 0]))
        first, last = max(centre - reach, 0), min(centre + reach + 1, size)
        split = 1 if skipgram else last - first - 1
        words[0 if skipgram else split] = sentence[centre]
        for at in range(last - first - 1):
            words[at + skipgram] = sentence[first + at + (first + at >= centre)]
        count = last - first
        for negative in draws[centre, 1:]:
            words[count] = negative
            count += negative != sentence[centre]
        inputs, targets, true = words[:split], words[split:count], last - first - split
        coming = draws[min(centre + 1, size - 1), 1:]
        _learn_word(vectors, state.duals, rule, inputs, targets, true, coming, scratch, errors)


@kernel
def train_word2vec(state: State, rule: Rule, bags: Bags, sampling: Sampling) -> None:
    sentence = np.empty(3 * MAX_WORDS, np.uint32)
    draws = np.empty((len(sentence), 1 + rule.negatives), np.uint32)
    # The centre word, its context and the negatives, so that either method's parts are slices.
    words = np.empty(1 + 2 * rule.window + rule.negatives, np.uint32)
    scratch = np.empty((2, state.vectors.shape[1]), np.float32)
    errors, drawn = np.empty(len(words), np.float32), 0
    for row in range(len(bags.spans)):
        own = sentence[: gather_rows(bags, row, sentence)]
        if len(own) > 1 and may_train(bags, state.header, state.words, row):
            prefetch_rows(state.vectors, own)
            drawn = _draw_for(own, sampling, rule.window, drawn, draws)
            _learn_sentence(state, rule, sampling.skipgram, own, draws, words, scratch, errors)
