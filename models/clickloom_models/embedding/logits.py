"""What JMV says of a query and an ad. Training and the sigmoid features share it.

The paper's logit for a part of the ad is the dot product of two mean vectors. The calibrated one
divides each sum by the root of its number of words, so that one telling word is not lost in a long
text, and adds what the words are worth on their own and what it is worth to repeat the query's.
"""

import math

from clickloom_models.embedding.bags import QUERY, TITLE, Bags, dot
from clickloom_models.embedding.state import AD_BIAS, ANY_MATCH, MATCH
from clickloom_models.jit import Array, step


@step
def span(bags: Bags, impression: int, part: int) -> slice:
    return slice(bags.spans[impression, part, 0], bags.spans[impression, part, 1])


@step
def share_of(rows: Array, calibrated: bool) -> float:
    """Each word's weight in its text's vector."""
    count = max(len(rows), 1)
    return 1 / (math.sqrt(count) if calibrated else count)


@step
def holds(rows: Array, row: int) -> bool:
    at = 0
    while at < len(rows) and rows[at] != row:
        at += 1
    return at < len(rows)


@step
def part_logit(
    vectors: Array, shared: Array, pooled: Array, part: int, query_rows: Array, rows: Array
) -> float:
    """The terms that depend on one part of the ad. Only calibrated JMV trains the scalars."""
    logit = dot(pooled, QUERY, pooled, part) + pooled[part, AD_BIAS]
    pair = 2 * (part - TITLE)
    for row in query_rows:
        if holds(rows, row):
            logit += vectors[row, MATCH + pair] + shared[ANY_MATCH + pair]
    return logit
