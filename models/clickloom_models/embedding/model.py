"""An embedding that learns. The mapped matrix and the transformer are both built on it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from clickloom_models.embedding.bags import Bags
from clickloom_models.embedding.jiwv import train_jiwv
from clickloom_models.embedding.jmv import train_jmv
from clickloom_models.embedding.labels import Labels
from clickloom_models.embedding.lanes import raise_to
from clickloom_models.embedding.optimizer import Rule
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.embedding.state import (
    BATCHES,
    CALIBRATED,
    READY,
    TRAINED_UNTIL_US,
    VECTOR,
    State,
    power_of_two,
)
from clickloom_models.embedding.vector_file import read_vectors, write_vectors
from clickloom_models.embedding.vocabulary import (
    CANDIDATES_PER_ROW,
    admit_words,
    count_words,
    random_starts,
)
from clickloom_models.embedding.word2vec import Sampling, noise_rows, train_word2vec
from clickloom_models.embedding.word_vectors import WordVectors
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array, kernel
from clickloom_models.strings import Strings
from clickloom_models.text.tokens import HASH, AdTexts, TextColumn, Words

START_LENGTH = 0.5  # of a new word's vector
MEAN_RATE_FACTOR = 6.0  # the paper's JMV divides gradients by two word counts, so needs long steps
_ROWS_PER_THREAD = 256  # fewer are not worth starting one


@kernel
def _record_training(header: Array, time_us: int) -> None:
    raise_to(header, TRAINED_UNTIL_US, time_us)
    header[READY] = 1


class Embedding(WordVectors):
    """`train` calls `observe` (one process at a time) and then `learn` (any number at once).

    Given a `state`, it works on those arrays, and tells `reserve` before it uses more rows.

    >>> import polars as pl
    >>> texts = AdTexts.of_frame(pl.DataFrame({"query": "watch", "title": ["clock", "sock"] * 50}))
    >>> model = Embedding(EmbeddingOptions())
    >>> model.train(texts, np.array([True, False] * 50), np.ones(100, np.int32))
    >>> [word for word, _ in model.neighbors("watch", 2)]
    ['watch', 'clock']
    """

    def __init__(
        self,
        options: EmbeddingOptions,
        state: State | None = None,
        reserve: Callable[[int], None] | None = None,
    ) -> None:
        super().__init__(State.in_memory(options) if state is None else state)
        self.options = options
        self.candidates = np.zeros(CANDIDATES_PER_ROW * power_of_two(options.capacity), np.int64)
        self._reserve = reserve
        of_means = (options.method, options.loss) == ("jmv", "paper")
        self._rule = Rule(
            dimension=options.dimension,
            learning_rate=options.learning_rate * (MEAN_RATE_FACTOR if of_means else 1.0),
            l1=float(options.l1),
            negative_weight=float(options.negative_weight),
            calibrated=options.loss == "calibrated",
            window=options.window,
            negatives=options.negatives,
        )
        if state is None:
            self.start()

    def start(self) -> None:
        """Set up a state of zeros."""
        self.state.header[CALIBRATED] = self.options.method == "jmv" and self._rule.calibrated
        if self.options.vectors:
            self._load(Path(self.options.vectors))

    def _load(self, path: Path) -> None:
        """Take the file's first words that the tokenizer can produce, as many as fit."""
        frozen = self.options.method == "pretrained"
        for batch in read_vectors(path, self.options.dimension):
            column = TextColumn.of_distinct(Strings.of(batch.words), np.arange(len(batch.words)))
            tokens, texts = column.whole_words()
            starts = batch.vectors[texts]
            if not frozen:
                starts *= START_LENGTH / np.linalg.norm(starts, axis=1, keepdims=True).clip(1e-6)
            self.admit(column.words, tokens, starts)
            if len(self) == self.options.capacity:
                break
        if not len(self):
            raise ClickloomError(f"{path} has only stop words and phrases. Give single words.")
        self.state.header[READY] = frozen

    def admit(self, column: Words, tokens: Array, starts: Array) -> None:
        """Give rows to the words of these tokens, which start as `starts`."""
        if self._reserve:
            self._reserve(min(len(self) + len(tokens), self.options.capacity))
        admit_words(self.state, column, tokens, starts, self.options.min_count)

    def train(
        self, texts: AdTexts, clicked: Array, positions: Array, times_us: Array | None = None
    ) -> None:
        """One pass over the impressions. With one thread the result is deterministic."""
        used = self._training_rows(texts, self._labels(texts, clicked, positions))
        if len(used):
            self.observe(used.query, used.title, used.description)
        self.learn(texts, clicked, positions, times_us)

    def train_sentences(self, sentences: TextColumn) -> None:
        """One pass of CBOW or skip-gram over plain text."""
        self.observe(sentences)
        nothing = TextColumn.missing(len(sentences))
        self._learn_sentences(self._bags(sentences.words, nothing.words, nothing.words), False)
        _record_training(self.state.header, 0)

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
                _, firsts = np.unique(column.words.tokens[tokens, HASH], return_index=True)
                tokens = tokens[np.sort(firsts)][: options.capacity]
                hashes = column.words.tokens[tokens, HASH]
                self.admit(
                    column.words, tokens, random_starts(hashes, options.dimension, START_LENGTH)
                )

    def learn(
        self, texts: AdTexts, clicked: Array, positions: Array, times_us: Array | None = None
    ) -> None:
        """Move the vectors of the words that have rows, without locks (Hogwild)."""
        labels = self._labels(texts, clicked, positions)
        if not len(texts):
            return
        # Before any vector moves, so that the time never understates what they have seen.
        _record_training(self.state.header, 0 if times_us is None else int(times_us.max()))
        texts = self._training_rows(texts, labels)
        bags = self._bags(texts.query.words, texts.title.words, texts.description.words)
        if self.options.method in ("jmv", "jiwv"):
            self._learn_labels(bags, labels)
        else:
            self._learn_sentences(bags, True)

    def export(self, path: Path | str) -> None:
        """Write the vectors in word2vec's text format, most frequent word first."""
        rows = np.argsort(-self.state.counts[: len(self)], kind="stable")
        vectors = self.state.vectors[rows, VECTOR : VECTOR + self.options.dimension]
        write_vectors(Path(path), map(self.spell, rows), vectors)

    @staticmethod
    def _labels(texts: AdTexts, clicked: Array, positions: Array) -> Labels:
        labels = Labels(np.array(clicked, np.bool_), np.array(positions, np.int32))
        if not labels.clicked.shape == labels.positions.shape == (len(texts),):
            raise ValueError("texts, clicked and positions must have the same number of rows")
        return labels

    def _training_rows(self, texts: AdTexts, labels: Labels) -> AdTexts:
        """The impressions that the method learns from."""
        if self.options.method in ("cbow", "skipgram"):
            return texts.take(labels.clicked)
        return texts.take(slice(0)) if self.options.method == "pretrained" else texts

    def _learn_labels(self, bags: Bags, labels: Labels) -> None:
        train = train_jmv if self.options.method == "jmv" else train_jiwv

        def run(part: slice) -> None:
            # Every row updates the shared scalars. A copy for each thread avoids contention.
            shared = self.state.shared.copy()
            own = Labels(labels.clicked[part], labels.positions[part])
            train(self.state, self._rule, bags._replace(spans=bags.spans[part]), own, shared)
            self.state.shared[:] = shared

        self._in_threads(run, len(bags.spans))

    def _learn_sentences(self, bags: Bags, shuffle: bool) -> None:
        if not len(self) or not len(bags.spans):
            return
        seed = int(self.state.header[BATCHES]) << 32
        noise = noise_rows(self.state.counts[: len(self)], seed)

        def run(part: slice) -> None:
            sampling = Sampling(noise, seed + part.start, shuffle, self.options.method != "cbow")
            train_word2vec(self.state, self._rule, bags._replace(spans=bags.spans[part]), sampling)

        self._in_threads(run, len(bags.spans))

    def _in_threads(self, run: Callable[[slice], None], rows: int) -> None:
        size = max(-(-rows // self.options.threads), _ROWS_PER_THREAD)
        parts = [slice(start, start + size) for start in range(0, rows, size)]
        if len(parts) == 1:
            run(parts[0])
        else:
            with ThreadPoolExecutor(len(parts)) as pool:
                list(pool.map(run, parts))
