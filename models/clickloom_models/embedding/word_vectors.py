"""An embedding that is only read: a snapshot, or a matrix that another process trains."""

from typing import Any

import numpy as np

from clickloom_models.embedding.bags import QUERY, Bags, find_bags
from clickloom_models.embedding.similarity import Matrix, similarities
from clickloom_models.embedding.state import READY, TRAINED_UNTIL_US, USED, VECTOR, State
from clickloom_models.jit import Array
from clickloom_models.strings import Strings
from clickloom_models.text.tokens import AdTexts, TextColumn, Words


class WordVectors:
    """Safe to use from several threads."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._matrix = Matrix.of(state)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A deep copy turns views into arrays of their own, so make the views again."""
        self.__dict__.update(attributes, _matrix=Matrix.of(attributes["state"]))

    def __len__(self) -> int:
        """The number of words."""
        return int(self.state.header[USED])

    @property
    def trained_until_us(self) -> int:
        """The newest time trained on; 0 if none."""
        return int(self.state.header[TRAINED_UNTIL_US])

    def similarities(self, texts: AdTexts) -> Array:
        """float32 [feature, row], in the order of `SIMILARITY_FEATURES`. NaN is null."""
        query, title, description = texts.query, texts.title, texts.description
        return similarities(self._matrix, query.words, title.words, description.words)

    def _bags(self, query: Words, title: Words, description: Words) -> Bags:
        index = self._matrix.buckets, self._matrix.links, self._matrix.words
        return Bags(*find_bags(*index, query, title, description))

    def spell(self, row: int) -> str:
        return self.state.spellings[row].tobytes().rstrip(b"\0").decode(errors="replace")

    def neighbors(self, text: str, count: int = 20) -> list[tuple[str, float]]:
        """The words nearest to the mean of the text's, with their cosines, nearest first."""
        words = TextColumn.of(Strings.of([text])).words
        spans, rows, _ = self._bags(words, words, words)
        rows = rows[slice(*spans[0, QUERY])]
        if not len(rows) or count <= 0 or not self.state.header[READY]:
            return []
        vectors = self.state.vectors[: len(self), VECTOR:]
        mean = vectors[rows].mean(axis=0)
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors) * (mean @ mean))
        cosines = (vectors @ mean / np.maximum(lengths, 1e-12)).clip(-1, 1)
        nearest = np.argpartition(-cosines, min(count, len(cosines)) - 1)[:count]
        nearest = nearest[np.argsort(-cosines[nearest], kind="stable")]
        return [(self.spell(row), float(cosines[row])) for row in nearest]
