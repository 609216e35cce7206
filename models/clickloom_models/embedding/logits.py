"""JMV's logit for a query and an ad. Training and the sigmoid features share it.

The paper's logit for a part of the ad is the dot product of two mean vectors. The calibrated one
divides each sum by the root of its number of words, so that one informative word is not lost in a
long text. It adds a bias for each word of the ad, and a weight for each query word that it repeats.
"""

import numpy as np

from clickloom_models.embedding.bags import QUERY, TITLE, Bags, holds, span
from clickloom_models.embedding.lanes import single
from clickloom_models.embedding.state import AD_BIAS, ANY_MATCH, MATCH
from clickloom_models.jit import Array, inline_kernel

_ONE, _MOST_LOGIT = single(1), single(30)


@inline_kernel
def sigmoid(logit: float) -> float:
    return _ONE / (_ONE + np.exp(-min(max(single(logit), -_MOST_LOGIT), _MOST_LOGIT)))


@inline_kernel
def share_of(rows: Array, calibrated: bool) -> float:
    """Each word's weight in its text's vector."""
    count = single(max(len(rows), 1))
    return _ONE / (np.sqrt(count) if calibrated else count)


@inline_kernel
def word_terms(
    vectors: Array, shared: Array, pooled: Array, bags: Bags, impression: int, part: int
) -> float:
    """The biases and match weights in a part's logit. Only calibrated JMV trains them."""
    logit, pair = pooled[part, AD_BIAS], 2 * (part - TITLE)
    for row in bags.rows[span(bags, impression, QUERY)]:
        is_repeated = single(holds(bags, impression, part, row))
        logit += is_repeated * (vectors[row, MATCH + pair] + shared[ANY_MATCH + pair])
    return logit
