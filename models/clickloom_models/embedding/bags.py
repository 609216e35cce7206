"""An impression's texts as rows of the matrix, and the sums over them that all methods share."""

from typing import NamedTuple

import numpy as np

from clickloom_models.embedding.lanes import LANES, add_product, load, spread, store, total
from clickloom_models.embedding.state import VECTOR
from clickloom_models.embedding.vocabulary import find_row
from clickloom_models.jit import Array, kernel, prefetch, step
from clickloom_models.text.tokens import FIRST_TOKEN, HASH, Words

QUERY, TITLE, DESCRIPTION = range(3)
_UNRESOLVED = -1


class Bags(NamedTuple):
    """The known words of each distinct text of a batch."""

    spans: Array  # int32 [row, part, 2]: the start and stop in `rows` and `words`
    rows: Array  # int32
    words: Array  # int64: who owned the row, since it may change hands


@kernel
def find_bags(
    buckets: Array, links: Array, owners: Array, query: Words, title: Words, description: Words
) -> tuple[Array, ...]:
    """The fields of `Bags`. Each text in use is looked up once."""
    parts = (query, title, description)
    most = len(query.tokens) + len(title.tokens) + len(description.tokens)
    spans = np.empty((len(query.text_of), 3, 2), np.int32)
    rows, words, count = np.empty(most, np.int32), np.empty(most, np.int64), 0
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
def prefetch_row(vectors: Array, row: int) -> None:
    for block in range(0, vectors.shape[1], LANES):
        prefetch(vectors, row * vectors.shape[1] + block)


@step
def prefetch_rows(bags: Bags, vectors: Array, impression: int) -> None:
    if impression < len(bags.spans):
        for part in range(3):
            for at in range(bags.spans[impression, part, 0], bags.spans[impression, part, 1]):
                prefetch_row(vectors, bags.rows[at])


@step
def gather_rows(bags: Bags, impression: int, out: Array) -> int:
    """List the rows of the query's words, then the ad's. Returns how many."""
    count = 0
    for part in range(3):
        for at in range(bags.spans[impression, part, 0], bags.spans[impression, part, 1]):
            out[count] = bags.rows[at]
            count += 1
    return count


@step
def pool(vectors: Array, rows: Array, share: float, out: Array, into: int) -> None:
    """`out[into]` becomes `share` times the sum of whole rows, scalars included."""
    width = vectors.shape[1]
    for block in range(0, width, LANES):
        pooled = spread(0)
        for at in range(len(rows)):
            pooled = add_product(pooled, spread(share), load(vectors, rows[at] * width + block))
        store(out, into * width + block, pooled)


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
