"""Word vectors as text: a word and its numbers a line, as in word2vec, GloVe and fastText."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from clickloom_models.embedding.optimizer import MAX_VALUE
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array

MAX_LINE_CHARACTERS = 1 << 16
_BATCH_LINES = 4096
_ADVICE = "Give a word2vec, GloVe or fastText file in its UTF-8 text form, plain or .gz."


@dataclass(frozen=True, slots=True)
class VectorBatch:
    words: list[str]
    vectors: Array  # float32 [word, dimension]


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields. Only ASCII separates: a word may hold other spaces."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS or "\0" in line:
                    raise ClickloomError(f"{path} line {number} is too long, or binary. {_ADVICE}")
                if fields := list(filter(None, line.rstrip("\n").replace("\t", " ").split(" "))):
                    yield number, fields
    except (OSError, EOFError, UnicodeDecodeError, zlib.error) as error:
        raise ClickloomError(f"Cannot read word vectors from {path}: {error}. {_ADVICE}") from error


def _parse(path: Path, number: int, fields: list[str], dimension: int) -> Array:
    try:
        vector = np.array(fields[-dimension:], np.float64)
    except ValueError as error:
        raise ClickloomError(f"{path} line {number}: {error}. {_ADVICE}") from error
    if len(fields) <= dimension:
        raise ClickloomError(
            f"{path} line {number} does not have a word and {dimension} numbers. {_ADVICE}"
        )
    if not np.abs(vector).max() <= MAX_VALUE:
        raise ClickloomError(
            f"{path} line {number} has a value that is not between -{MAX_VALUE:g} and "
            f"{MAX_VALUE:g}. Scale the vectors down, or remove the line."
        )
    return vector


def _is_number(field: str) -> bool:
    return field.lstrip("+-").replace(".", "", 1).isdecimal()


def read_vectors(path: Path, dimension: int) -> Iterator[VectorBatch]:
    """The file's words in its own order, which by custom is most frequent first."""
    words: list[str] = []
    vectors: list[Array] = []
    promised, found = None, 0
    for number, fields in _lines(path):
        if not found and promised is None:
            is_header = len(fields) == 2 and all(map(str.isdecimal, fields))
            width = int(fields[1]) if is_header else len(fields) - 1
            if width != dimension:
                raise ClickloomError(
                    f"{path} line {number} gives {width} numbers a word, and embedding.dimension "
                    f"is {dimension}. Make them equal. {_ADVICE}"
                )
            if is_header:
                promised = int(fields[0])
                continue
        # GloVe has a few words with spaces in them, such as ". . .".
        if len(fields) > dimension + 1 and _is_number(fields[-dimension - 1]):
            raise ClickloomError(f"{path} line {number} has over {dimension} numbers. {_ADVICE}")
        vectors.append(_parse(path, number, fields, dimension))
        words.append(" ".join(fields[:-dimension]))
        found += 1
        if len(words) == _BATCH_LINES:
            yield VectorBatch(words, np.array(vectors, np.float32))
            words, vectors = [], []
    if not found or found < (promised or 0):
        raise ClickloomError(f"{path} ends early, after {found} words. Copy the whole file again.")
    if words:
        yield VectorBatch(words, np.array(vectors, np.float32))


def write_vectors(path: Path, words: Iterable[str], vectors: Array) -> None:
    """The word2vec text format. Nine digits bring a float32 back exactly."""
    opener = gzip.open if path.suffix == ".gz" else open
    line = "%s" + " %.9g" * vectors.shape[1] + "\n"
    with opener(path, "wt", encoding="utf-8") as file:
        file.write(f"{len(vectors)} {vectors.shape[1]}\n")
        file.writelines(
            line % (word, *row.tolist()) for word, row in zip(words, vectors, strict=True)
        )
