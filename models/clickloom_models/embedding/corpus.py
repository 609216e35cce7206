"""Generic word vectors, from text that has nothing to do with clicks."""

from collections.abc import Iterable
from itertools import islice

from msgspec.structs import replace

from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.strings import Strings
from clickloom_models.text.tokens import MAX_WORDS, TextColumn

_BATCH_SENTENCES = 8192
_PIECE_WORDS = MAX_WORDS // 2  # leaves room for words that the tokenizer splits further


def _pieces(line: str) -> Iterable[str]:
    words = line.split()
    return (" ".join(words[at : at + _PIECE_WORDS]) for at in range(0, len(words), _PIECE_WORDS))


def train_on_corpus(lines: Iterable[str], options: EmbeddingOptions | None = None) -> Embedding:
    """One pass of skip-gram. `export` the result to use it as `embedding.vectors`."""
    model = Embedding(replace(options or EmbeddingOptions(), method="skipgram"))
    sentences = (piece for line in lines for piece in _pieces(line))
    while batch := list(islice(sentences, _BATCH_SENTENCES)):
        model.train_sentences(TextColumn.of(Strings.of(batch)))
    return model
