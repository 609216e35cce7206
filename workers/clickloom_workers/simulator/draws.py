"""Random values that a key fixes, so that a query or a pair needs no stored row."""

import numpy as np

from clickloom_models.jit import Array


def fixed_uniform(*keys: Array | int) -> Array:
    """Uniform in (0, 1), and the same whenever the keys are. The mixer is SplitMix64's."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return ((state >> np.uint64(12)) + 0.5) / 2.0**52


def fixed_noise(*keys: Array | int) -> Array:
    """Logistic with mean 0 and variance 1, and the same whenever the keys are."""
    uniform = fixed_uniform(*keys)
    return np.log(uniform / (1 - uniform)) * (np.sqrt(3) / np.pi)


def zipf_rank(uniform: Array, count: Array | int, offset: float = 1.0) -> Array:
    """Ranks below `count`, with probability falling as 1 / (rank + offset)."""
    rank = offset * ((1 + count / offset) ** uniform - 1)
    return np.minimum(rank.astype(np.int64), count - 1)
