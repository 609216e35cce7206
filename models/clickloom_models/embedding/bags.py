"""An impression's texts as rows of the matrix, and the sums over them that all methods share."""

from typing import NamedTuple

import numpy as np

from clickloom_models.embedding.lanes import LANES, add_product, load, spread, store, total
from clickloom_models.embedding.state import VECTOR, State
from clickloom_models.embedding.vocabulary import find_row
from clickloom_models.jit import Array, kernel, prefetch, step
from clickloom_models.text.tokens import FIRST_TOKEN, HASH, Words

QUERY, TITLE, DESCRIPTION = range(3)
_UNRESOLVED = -1


class Matrix(NamedTuple):
    """What scoring needs of a `State`. Always read-only, so that kernels compile once."""

    header: Array
    shared: Array
    buckets: Array
    links: Array
    words: Array
    vectors: Array

    @classmethod
    def of(cls, state: State) -> "Matrix":
        views = [getattr(state, name).view() for name in cls._fields]
        for view in views:
            view.flags.writeable = False
        return cls(*views)


class Bags(NamedTuple):
    """The known words of each distinct text of a batch."""

    spans: Array  # int32 [row, part, 2]: the start and stop in `rows` and `words`
    rows: Array  # int32
    words: Array  # int64: who owned the row, since it may change hands


@kernel
def find_bags(matrix: Matrix, query: Words, title: Words, description: Words) -> tuple[Array, ...]:
    """The fields of `Bags`. Each text in use is looked up once."""
    parts = (query, title, description)
    most = len(query.tokens) + len(title.tokens) + len(description.tokens)
    spans = np.empty((len(query.text_of), 3, 2), np.int32)
    rows, words, count = np.empty(most, np.int32), np.empty(most, np.int64), 0
    buckets, links, owners = matrix.buckets, matrix.links, matrix.words
    for part in range(3):
        text_of, bounds, tokens, _ = parts[part]
        known = np.empty((len(bounds), 2), np.int32)
        for text in text_of:
            known[text, 0] = _UNRESOLVED
        for impression in range(len(text_of)):
            text = text_of[impression]
            if known[text, 0] == _UNRESOLVED:
                known[text, 0] = count
                for token in range(bounds[text, FIRST_TOKEN], bounds[text + 1, FIRST_TOKEN]):
                    words[count] = tokens[token, HASH]
                    rows[count] = find_row(buckets, links, owners, words[count])
                    count += rows[count] >= 0
                known[text, 1] = count
            spans[impression, part, 0], spans[impression, part, 1] = known[text, 0], known[text, 1]
    return spans, rows, words


@step
def still_owned(bags: Bags, owners: Array, impression: int) -> bool:
    """False if one of the impression's rows has changed hands since it was looked up."""
    owned = True
    for part in range(3):
        for at in range(bags.spans[impression, part, 0], bags.spans[impression, part, 1]):
            owned &= owners[bags.rows[at]] == bags.words[at]
    return owned


@step
def prefetch_rows(bags: Bags, vectors: Array, impression: int) -> None:
    if impression < len(bags.spans):
        width = vectors.shape[1]
        for part in range(3):
            for at in range(bags.spans[impression, part, 0], bags.spans[impression, part, 1]):
                for block in range(0, width, 2 * LANES):  # the hardware fetches lines in pairs
                    prefetch(vectors, bags.rows[at] * width + block)


@step
def mean_row(vectors: Array, rows: Array, start: int, stop: int, out: Array, into: int) -> None:
    """`out[into]` becomes the mean of whole rows, scalars included; zero if there are none."""
    width = vectors.shape[1]
    share = spread(1 / max(stop - start, 1))
    for block in range(0, width, LANES):
        mean = spread(0)
        for at in range(start, stop):
            mean = add_product(mean, share, load(vectors, rows[at] * width + block))
        store(out, into * width + block, mean)


@step
def dot(left: Array, left_row: int, right: Array, right_row: int) -> float:
    width = left.shape[1]
    sums = spread(0)
    for block in range(VECTOR, width, LANES):
        first, second = load(left, left_row * width + block), load(right, right_row * width + block)
        sums = add_product(sums, first, second)
    return total(sums)


@step
def clear(out: Array, into: int) -> None:
    for block in range(0, out.shape[1], LANES):
        store(out, into * out.shape[1] + block, spread(0))


@step
def add_scaled(out: Array, into: int, scale: float, source: Array, row: int) -> None:
    width = out.shape[1]
    for block in range(VECTOR, width, LANES):
        at, addend = into * width + block, load(source, row * width + block)
        store(out, at, add_product(load(out, at), spread(scale), addend))


@step
def sigmoid(logit: float) -> float:
    return 1 / (1 + np.exp(np.float32(-min(max(logit, -30), 30))))
