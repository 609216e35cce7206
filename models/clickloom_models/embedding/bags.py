"""An impression's texts as rows of the matrix."""

from typing import NamedTuple

import numpy as np

from clickloom_models.embedding.lanes import LANES, equal_lanes, prefetch_row
from clickloom_models.embedding.state import USED
from clickloom_models.embedding.vocabulary import find_row, prefetch_tokens
from clickloom_models.jit import Array, inline_kernel, kernel, prefetch
from clickloom_models.text.tokens import FIRST_TOKEN, HASH, Words

QUERY, TITLE, DESCRIPTION = range(3)
_UNRESOLVED = -1


class Bags(NamedTuple):
    """The known words of each distinct text of a batch."""

    spans: Array  # int32 [row, part, 2]: the start and stop in `rows` and `words`
    rows: Array  # uint32, with a block to spare at the end
    words: Array  # int64: the hash of the row's word, since a row can be reassigned


@kernel
def find_bags(
    buckets: Array, links: Array, owners: Array, query: Words, title: Words, description: Words
) -> tuple[Array, ...]:
    """The fields of `Bags`. Each text in use is looked up once."""
    parts = (query, title, description)
    most = len(query.tokens) + len(title.tokens) + len(description.tokens)
    spans = np.empty((len(query.text_of), 3, 2), np.int32)
    rows, words, count = np.empty(most + LANES, np.uint32), np.empty(most, np.int64), 0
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
                    prefetch_tokens(buckets, links, owners, tokens, token)
                    row = find_row(buckets, links, owners, tokens[token, HASH])
                    rows[count], words[count] = row, tokens[token, HASH]
                    count += row >= 0
                known[text, 1] = count
            spans[impression, part, 0], spans[impression, part, 1] = known[text, 0], known[text, 1]
    return spans, rows, words[:count]


@inline_kernel
def span(bags: Bags, impression: int, part: int) -> slice:
    return slice(bags.spans[impression, part, 0], bags.spans[impression, part, 1])


@inline_kernel
def size_of(bags: Bags, impression: int, part: int) -> int:
    return int(bags.spans[impression, part, 1] - bags.spans[impression, part, 0])


@inline_kernel
def still_owned(bags: Bags, owners: Array, impression: int) -> bool:
    """False if one of the impression's rows was reassigned since it was looked up."""
    for part in range(3):
        for at in range(bags.spans[impression, part, 0], bags.spans[impression, part, 1]):
            if owners[bags.rows[at]] != bags.words[at]:
                return False
    return True


@inline_kernel
def may_train(bags: Bags, header: Array, owners: Array, impression: int) -> bool:
    """A trainer reassigns rows only when the matrix is full, so until then nothing is checked."""
    return header[USED] < len(owners) or still_owned(bags, owners, impression)


@inline_kernel
def prefetch_lists(bags: Bags, impression: int) -> None:
    """Start loading the lists of rows, so that prefetching the rows does not wait for them."""
    for part in range(3):
        prefetch(bags.rows, bags.spans[impression, part, 0])
        prefetch(bags.rows, bags.spans[impression, part, 1])


@inline_kernel
def prefetch_rows(vectors: Array, rows: Array) -> None:
    for row in rows:
        prefetch_row(vectors, row)


@inline_kernel
def gather_rows(bags: Bags, impression: int, out: Array) -> int:
    """List the rows of the query's words, then the ad's. Returns how many."""
    count = 0
    for part in range(3):
        for row in bags.rows[span(bags, impression, part)]:
            out[count] = row
            count += 1
    return count


@inline_kernel
def holds(bags: Bags, impression: int, part: int, row: int) -> bool:
    at, stop, found = bags.spans[impression, part, 0], bags.spans[impression, part, 1], 0
    while at + LANES < stop:
        found |= equal_lanes(bags.rows, at, row)
        at += LANES
    return bool(found | equal_lanes(bags.rows, at, row) & ((1 << (stop - at)) - 1))
