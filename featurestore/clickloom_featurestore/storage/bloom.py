"""A Bloom filter with all of a key's bits in one word, so that a test is one memory read."""

import numpy as np

from clickloom_models.jit import Array, inline_kernel, kernel


@inline_kernel
def word_of(words: Array, key: np.uint64) -> int:
    """Rises with the key, so that sorted keys are added in one sweep."""
    return int(np.int64(((key >> np.uint64(32)) * np.uint64(len(words))) >> np.uint64(32)))


@inline_kernel
def _bits_of(key: np.uint64) -> np.uint64:
    bits = np.uint64(0)
    for shift in range(0, 24, 6):
        bits |= np.uint64(1) << ((key >> np.uint64(shift)) & np.uint64(63))
    return bits


@inline_kernel
def may_hold(words: Array, key: np.uint64) -> bool:
    """An empty array stands for a filter that holds nothing."""
    return len(words) > 0 and words[word_of(words, key)] & _bits_of(key) == _bits_of(key)


@kernel
def add_keys(words: Array, keys: Array) -> None:
    for key in keys:
        words[word_of(words, key)] |= _bits_of(key)
