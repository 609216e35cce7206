"""Stable 64-bit hashes. They are stored, so changing one changes the state format.

Zero is kept for "missing": no text hashes to it but the empty one.
"""

import numpy as np

from clickloom_models.jit import Array, inline_kernel, kernel, load_word
from clickloom_models.strings import Strings

MISSING = np.uint64(0)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inline_kernel
def mix(value: np.uint64) -> np.uint64:
    """The SplitMix64 finalizer: a bijection in which every bit depends on every other."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inline_kernel
def combine(first: np.uint64, second: np.uint64) -> np.uint64:
    """The hash of an ordered pair, missing if either part is."""
    if first == MISSING or second == MISSING:
        return MISSING
    return max(mix(first * _GOLDEN + second), np.uint64(1))


@inline_kernel
def hash_bytes(data: Array, start: int, stop: int) -> np.uint64:
    if start == stop:
        return MISSING
    state = np.uint64(stop - start) * _GOLDEN
    while start + 8 <= stop:
        state = mix(state ^ load_word(data, start))
        start += 8
    tail = np.uint64(0)
    for at in range(start, stop):
        tail = (tail << np.uint64(8)) | np.uint64(data[at])
    return max(mix(state + tail), np.uint64(1))


@kernel
def _hash_each(offsets: Array, data: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        hashes[row] = hash_bytes(data, offsets[row], offsets[row + 1])


def hash_strings(strings: Strings) -> Array:
    hashes = np.empty(len(strings.offsets) - 1, np.uint64)
    _hash_each(strings.offsets, strings.data, hashes)
    return hashes


@kernel
def combine_each(first: Array, second: Array) -> Array:
    hashes = np.empty(len(first), np.uint64)
    for row in range(len(first)):
        hashes[row] = combine(first[row], second[row])
    return hashes
