"""Joint individual word vectors: equations 6 and 7 of Lee and Hu (2015)."""

import numpy as np

from clickloom_models.embedding.bags import QUERY, Bags, gather_rows, may_train, prefetch_rows, span
from clickloom_models.embedding.labels import Labels, move_offset, offset_at
from clickloom_models.embedding.lanes import add_scaled, clear, dot, single
from clickloom_models.embedding.logits import sigmoid
from clickloom_models.embedding.optimizer import Rule, move_vector
from clickloom_models.embedding.state import State
from clickloom_models.jit import Array, inline_kernel, kernel
from clickloom_models.text.tokens import MAX_WORDS


@inline_kernel
def _find_gradients(
    vectors: Array, words: Array, asked: int, offset: float, clicked: bool, gradients: Array
) -> float:
    """Pair each of the first `asked` words with each later one. Returns the mean error."""
    for word in range(len(words)):
        clear(gradients, word)
    errors = 0.0
    for first in range(asked):
        for second in range(asked, len(words)):
            error = sigmoid(offset + dot(vectors, words[first], vectors, words[second])) - clicked
            add_scaled(gradients, first, error, vectors, words[second], None)
            add_scaled(gradients, second, error, vectors, words[first], None)
            errors += error
    return errors / (asked * (len(words) - asked))


@kernel
def train_jiwv(state: State, rule: Rule, bags: Bags, labels: Labels, shared: Array) -> None:
    vectors, words = state.vectors, np.empty(3 * MAX_WORDS, np.uint32)
    duals, owners = state.duals, state.words
    gradients = np.empty((len(words), vectors.shape[1]), np.float32)
    for row in range(len(bags.spans)):
        for part in range(3):
            prefetch_rows(vectors, bags.rows[span(bags, min(row + 1, len(bags.spans) - 1), part)])
        asked = bags.spans[row, QUERY, 1] - bags.spans[row, QUERY, 0]
        count = gather_rows(bags, row, words)
        if not 0 < asked < count or not may_train(bags, state.header, owners, row):
            continue
        clicked, position = labels.clicked[row], labels.positions[row]
        weight = single(1 if clicked else rule.negative_weight)
        offset = offset_at(shared, position)
        error = _find_gradients(vectors, words[:count], asked, offset, clicked, gradients)
        for word in range(count):
            norm = dot(gradients, word, gradients, word)
            move_vector(vectors, duals, rule, words[word], weight, gradients, word, norm)
        if rule.calibrated:
            move_offset(shared, position, weight * error)
