"""The arrays of an embedding. They may live in memory or in a file that processes share."""

from typing import NamedTuple, Self

import numpy as np

from clickloom_models.embedding.lanes import LANES
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.jit import Array
from clickloom_models.text.tokens import MAX_WORD_BYTES

# `header`: rows in use, batches observed, whether the vectors are usable yet, the newest time
# trained on, and whether the vectors were trained by calibrated JMV.
USED, BATCHES, READY, TRAINED_UNTIL_US, CALIBRATED = range(5)

# A row of `vectors` is one block of scalars, then the vector, padded with zeros to whole blocks.
# Each learned scalar is followed by its sum of squared gradients. MATCH is two such pairs, for
# the word's being repeated in the title and in the description.
SQUARES, UPDATES, QUERY_BIAS, AD_BIAS, MATCH = 0, 1, 2, 4, 6
VECTOR = LANES

# `shared` holds learned scalars too: a bias, MATCH for any word, and an offset for each position.
POSITIONS = 32
BIAS, ANY_MATCH, OFFSETS = 0, 2, 6

Layout = dict[str, tuple[str, tuple[int, ...]]]


class State(NamedTuple):
    header: Array
    shared: Array
    buckets: Array  # the first row of each hash chain, plus one
    links: Array  # the next row of a chain, plus one
    words: Array  # the hash of the word that owns each row; 0 while it is reassigned
    counts: Array  # how often the word has been seen
    last_seen: Array  # in which batch
    spellings: Array
    vectors: Array
    duals: Array  # RDA only: each number's start, sum of gradients and sum of their squares

    @classmethod
    def in_memory(cls, options: EmbeddingOptions) -> Self:
        return cls(**{name: _aligned_zeros(*form) for name, form in layout(options).items()})


PER_WORD = ("words", "counts", "last_seen", "spellings", "vectors", "duals")


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def layout(options: EmbeddingOptions) -> Layout:
    """The type and shape of each array. All start as zeros."""
    rows, padded = options.capacity, -(-options.dimension // LANES) * LANES
    return {
        "header": ("int64", (5,)),
        "shared": ("float32", (OFFSETS + 2 * POSITIONS,)),
        "buckets": ("int32", (power_of_two(rows),)),
        "links": ("int32", (rows,)),
        "words": ("int64", (rows,)),
        "counts": ("int64", (rows,)),
        "last_seen": ("int64", (rows,)),
        "spellings": ("uint8", (rows, MAX_WORD_BYTES)),
        "vectors": ("float32", (rows, VECTOR + padded)),
        "duals": ("float32", (rows, 3, padded if options.optimizer == "rda" else 0)),
    }


def _aligned_zeros(dtype: str, shape: tuple[int, ...]) -> Array:
    """Zeros that start on a cache line, so that no block straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
