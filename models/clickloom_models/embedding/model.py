"""An embedding that learns. The mapped matrix and the transformer are both built on it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from clickloom_models.embedding.bags import Bags, find_bags
from clickloom_models.embedding.jiwv import train_jiwv
from clickloom_models.embedding.jmv import train_jmv
from clickloom_models.embedding.labels import Labels
from clickloom_models.embedding.lanes import raise_to
from clickloom_models.embedding.optimizer import Rule
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.embedding.state import BATCHES, READY, TRAINED_UNTIL_US, State, power_of_two
from clickloom_models.embedding.vocabulary import (
    CANDIDATES_PER_ROW,
    admit_words,
    count_words,
    random_starts,
)
from clickloom_models.embedding.word_vectors import WordVectors
from clickloom_models.jit import Array, kernel
from clickloom_models.text.tokens import AdTexts, TextColumn

KNOBS = [0.5, 0.1, 1.0, 0.1, 0, 0, 0, 0, 0, 0, 0, 0]
_ROWS_PER_THREAD = 256  # fewer are not worth starting one


@kernel
def _mark_trained(header: Array, time_us: int) -> None:
    raise_to(header, TRAINED_UNTIL_US, time_us)
    header[READY] = 1


class Embedding(WordVectors):
    """`train` is `observe`, which one process may call, then `learn`, which any number may.

    `reserve` is told how many rows are about to be in use.
    """

    def __init__(
        self,
        options: EmbeddingOptions,
        state: State | None = None,
        reserve: Callable[[int], None] = lambda rows: None,
    ) -> None:
        super().__init__(State.in_memory(options) if state is None else state)
        self.options = options
        self.candidates = np.zeros(CANDIDATES_PER_ROW * power_of_two(options.capacity), np.int64)
        self._reserve = reserve
        self._rule = Rule(
            float(options.learning_rate),
            KNOBS[3],
            float(options.l1),
            float(options.negative_weight),
            options.offsets,
            options.window,
            options.negatives,
            np.array(KNOBS, np.float64),
        )

    def train(
        self, texts: AdTexts, clicked: Array, positions: Array, times_us: Array | None = None
    ) -> None:
        """One pass over the impressions. With one thread the result is deterministic."""
        self.observe(texts.query, texts.title, texts.description)
        self.learn(texts, clicked, positions, times_us)

    def observe(self, *columns: TextColumn) -> None:
        """Count the words, and give rows to those that reach `min_count`."""
        options = self.options
        self.state.header[BATCHES] += 1
        # Count all before admitting any: a word of this batch must not look stale.
        earned = [
            count_words(self.state, self.candidates, column.words, options.min_count)
            for column in columns
        ]
        for column, tokens in zip(columns, earned, strict=True):
            if len(tokens):
                _, firsts = np.unique(column.words.tokens[tokens, 0], return_index=True)
                tokens = tokens[np.sort(firsts)][: options.capacity]
                starts = random_starts(column.words, tokens, options.dimension, KNOBS[2])
                self._reserve(min(len(self) + len(tokens), options.capacity))
                admit_words(self.state, column.words, tokens, starts, options.min_count)

    def learn(
        self, texts: AdTexts, clicked: Array, positions: Array, times_us: Array | None = None
    ) -> None:
        """Move the vectors of the words that have rows, without locks (Hogwild)."""
        clicked, positions = np.array(clicked, np.bool_), np.array(positions, np.int32)
        if not clicked.shape == positions.shape == (len(texts),):
            raise ValueError("texts, clicked and positions must have the same number of rows")
        if not len(texts):
            return
        # Before any vector moves, so that the time never understates what they have seen.
        _mark_trained(self.state.header, 0 if times_us is None else int(times_us.max()))
        columns = texts.query.words, texts.title.words, texts.description.words
        spans, rows, words = find_bags(self._matrix, *columns)
        train = train_jmv if self.options.method == "jmv" else train_jiwv

        def run(part: slice) -> None:
            # Every row moves the shared scalars, so threads would fight over them: each has a copy.
            shared = self.state.shared.copy()
            labels = Labels(clicked[part], positions[part])
            train(self.state, self._rule, Bags(spans[part], rows, words), labels, shared)
            self.state.shared[:] = shared

        self._in_threads(run, len(texts))

    def _in_threads(self, run: Callable[[slice], None], rows: int) -> None:
        size = max(-(-rows // self.options.threads), _ROWS_PER_THREAD)
        parts = [slice(start, start + size) for start in range(0, rows, size)]
        if len(parts) == 1:
            run(parts[0])
        elif parts:
            with ThreadPoolExecutor(len(parts)) as pool:
                list(pool.map(run, parts))
