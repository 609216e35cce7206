"""Columns of text as word hashes.

A word is a run of letters and digits, which `.`, `'` and `&` may join and a currency or percent
sign may touch: `watchco.com`, `$35.90` and `20%` stay whole. Scripts without spaces give each pair
of neighbouring characters, and Han gives the single characters too.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from clickloom_models.hashing import hash_strings, mix
from clickloom_models.jit import Array, inline_kernel, kernel, load_word
from clickloom_models.strings import Strings
from clickloom_models.text import characters as c
from clickloom_models.text.byte_lanes import BYTES, between, copy_lowered, trailing_ones
from clickloom_models.text.characters import KINDS, read_character
from clickloom_models.text.normalize import fold_case
from clickloom_models.text.stop_words import is_stop_word

MAX_WORDS = 128  # of one text; the rest are ignored
MAX_WORD_BYTES = 64  # a longer word is dropped
_NO_TEXTS = Strings.of([])

# The columns of `Words.bounds` and `Words.tokens`.
FIRST_TOKEN, FIRST_BYTE = 0, 1
HASH, PLACE = 0, 1


class Words(NamedTuple):
    """A `TextColumn` as kernels take it."""

    text_of: Array  # int32 [row]: which distinct text the row has
    bounds: Array  # int64 [text + 1, 2]: where each text starts in `tokens` and in `letters`
    tokens: Array  # int64 [token, 2]: the hash, never 0; and start in `letters` * 256 + length
    letters: Array  # uint8: the normalized texts


@inline_kernel
def _emit(letters: Array, start: int, stop: int, tokens: Array, count: int) -> int:
    size = stop - start
    if size > MAX_WORD_BYTES:
        return count
    is_kept = not is_stop_word(letters, start, stop)
    tokens[count, PLACE] = start * 256 + size
    state = np.uint64(size)
    while start + 16 < stop:
        state = mix(state ^ load_word(letters, start))
        start += 8
    # A branch here would be mispredicted, so the last round is always computed, and masked.
    is_long = start + 8 < stop
    state ^= (state ^ mix(state ^ load_word(letters, start))) * np.uint64(is_long)
    start += 8 * is_long
    tail = load_word(letters, start) << np.uint64(64 - 8 * (stop - start))
    tokens[count, HASH] = max(mix(mix(state) ^ tail), np.uint64(1))
    return count + is_kept


@inline_kernel
def _end_of_letters(letters: Array, at: int, stop: int) -> int:
    """Skip a run of a to z, or the first `BYTES` of a longer one."""
    return min(at + int(trailing_ones(between(letters, at, 97, 122))), stop)


@inline_kernel
def _end_of_word(kinds: Array, letters: Array, at: int, stop: int, last: int) -> int:
    """Where a word ends, given that a character of kind `last` ends at `at`."""
    while True:
        end = _end_of_letters(letters, at, stop)
        if end > at:
            at, last = end, c.LETTER
        kind, after = read_character(kinds, letters, at, stop)
        if kind == c.JOINER or (kind == c.COMMA and last == c.DIGIT):
            following, after = read_character(kinds, letters, after, stop)
            if following != c.DIGIT and (following != c.LETTER or kind == c.COMMA):
                return at
            kind = following
        elif kind == c.SIGN and last == c.DIGIT:
            return after
        elif kind != c.LETTER and kind != c.DIGIT:
            return at
        at, last = after, kind


@inline_kernel
def _split(kinds: Array, letters: Array, at: int, stop: int, tokens: Array, count: int) -> int:
    """Append one text's words to the `count` that `tokens` holds."""
    limit = count + MAX_WORDS
    previous, previous_start = c.BREAK, at
    while at < stop and count < limit:
        # Most words are a run of a to z, and then a space.
        end = _end_of_letters(letters, at, stop)
        if end > at and (end == stop or letters[end] == 32):
            count = _emit(letters, at, end, tokens, count)
            previous, at = c.BREAK, end + 1
            continue
        kind, end = read_character(kinds, letters, at, stop)
        alone = kind == c.SYMBOL
        if kind >= c.HAN:
            following, after = read_character(kinds, letters, end, stop)
            while following == c.MARK:
                end = after
                following, after = read_character(kinds, letters, end, stop)
            if previous == kind:
                count = _emit(letters, previous_start, end, tokens, count)
            alone = kind == c.HAN or (previous != kind and following != kind)
        elif (
            c.LETTER <= kind <= c.DIGIT
            or (kind == c.SIGN and end < stop and 48 <= letters[end] <= 57)  # a price
        ):
            end, alone = _end_of_word(kinds, letters, end, stop, kind), True
        if alone and count < limit:
            count = _emit(letters, at, end, tokens, count)
        previous, previous_start, at = kind, at, end
    return count


@inline_kernel
def _copy_plain(data: Array, start: int, stop: int, letters: Array, size: int) -> bool:
    """Copy a text in lower case. False unless it is printable ASCII with single inner spaces."""
    if stop == start or stop + BYTES >= len(data):
        return False
    odd = (data[start] == 32) | (data[stop - 1] == 32)
    for at in range(start, stop, BYTES):
        copy_lowered(data, at, letters, size + at - start)
        doubled = between(data, at, 32, 32) & between(data, at + 1, 32, 32)
        odd |= (doubled | ~between(data, at, 32, 126)) & ((1 << min(stop - at, BYTES)) - 1) != 0
    return not odd


@inline_kernel
def _copy_normal(data: Array, start: int, stop: int, letters: Array, size: int) -> tuple[int, int]:
    """`fold_case` for ASCII; other bytes pass through. Returns the new size, and all bits seen."""
    first, bits, after_space = size, 0, True
    for at in range(start, stop):
        byte = data[at]
        bits |= byte
        space = (byte == 32) | ((byte >= 9) & (byte <= 13)) | ((byte >= 28) & (byte <= 31))
        letters[size] = 32 if space else byte + 32 * ((byte >= 65) & (byte <= 90))
        size += 1 - (space & after_space)
        after_space = space
    return size - (after_space and size > first), bits


@kernel
def _tokenize(
    kinds: Array, offsets: Array, data: Array, rows: Array, ends: Array, normal: Array
) -> tuple[Array, Array, Array, Array]:
    """Split the strings at `rows`. `ends` and `normal` hold those that are not ASCII, normalized.

    The last result lists the rows that are not ASCII. If `normal` lacks them, the rest is invalid.
    """
    total, most = len(normal), min(MAX_WORDS * (len(ends) - 1), len(normal))
    for row in rows:
        total += offsets[row + 1] - offsets[row]
        most += min(MAX_WORDS, 2 * (offsets[row + 1] - offsets[row] + 1) // 3 + 1)
    bounds = np.empty((len(rows) + 1, 2), np.int64)
    tokens = np.empty((most, 2), np.int64)
    letters = np.empty(total + BYTES, np.uint8)
    foreign = np.empty(len(rows), np.int32)
    count, size, found, given = 0, 0, 0, len(ends) - 1
    for text in range(len(rows)):
        bounds[text, FIRST_TOKEN], bounds[text, FIRST_BYTE] = count, size
        first, start, stop = size, offsets[rows[text]], offsets[rows[text] + 1]
        if _copy_plain(data, start, stop, letters, first):
            size += stop - start
        else:
            size, bits = _copy_normal(data, start, stop, letters, first)
            if bits >= 0x80:
                if given:
                    size, _ = _copy_normal(normal, ends[found], ends[found + 1], letters, first)
                foreign[found], found = rows[text], found + 1
        if found <= given:
            count = _split(kinds, letters, first, size, tokens, count)
    bounds[len(rows), FIRST_TOKEN], bounds[len(rows), FIRST_BYTE] = count, size
    return bounds, tokens[:count], letters, foreign[:found]


@kernel
def _find_distinct(hashes: Array) -> tuple[Array, Array]:
    """Each row's distinct text, and the first row of each."""
    slots = 2
    while slots < 2 * len(hashes):
        slots *= 2
    table = np.empty(slots, np.int32)
    for slot in range(slots):
        table[slot] = -1
    text_of, firsts, found = np.empty(len(hashes), np.int32), np.empty(len(hashes), np.int32), 0
    for row in range(len(hashes)):
        slot = int(np.int64(hashes[row])) & (slots - 1)
        while table[slot] >= 0 and hashes[firsts[table[slot]]] != hashes[row]:
            slot = (slot + 1) & (slots - 1)
        if table[slot] < 0:
            table[slot], firsts[found] = found, row
            found += 1
        text_of[row] = table[slot]
    return text_of, firsts[:found]


def _normalized(strings: Strings, rows: Array) -> Strings:
    data = strings.data.data
    spans = zip(strings.offsets[rows].tolist(), strings.offsets[rows + 1].tolist(), strict=True)
    texts = (fold_case(str(data[start:stop], "utf-8", "replace")) for start, stop in spans)
    return Strings.of(text.replace("\u2019", "'") for text in texts)


def _words(strings: Strings, rows: Array, text_of: Array) -> Words:
    *found, foreign = _tokenize(KINDS, *strings, rows, *_NO_TEXTS)
    if len(foreign):
        *found, _ = _tokenize(KINDS, *strings, rows, *_normalized(strings, foreign))
    return Words(text_of, *found)


@dataclass(slots=True)
class TextColumn:
    """One text a row, each distinct text tokenized once. A missing text has no words."""

    words: Words

    @classmethod
    def of(cls, strings: Strings) -> Self:
        text_of, firsts = _find_distinct(hash_strings(strings))
        return cls(_words(strings, firsts, text_of))

    @classmethod
    def of_column(cls, column: pl.Series) -> Self:
        """Only the distinct texts are copied out of the column."""
        text_of, firsts = _find_distinct(column.hash().to_numpy(writable=True))
        return cls.of_distinct(Strings.of_column(column[firsts]), text_of)

    @classmethod
    def of_distinct(cls, distinct: Strings, index: Array) -> Self:
        """Row `i` has the text `distinct[index[i]]`."""
        rows = np.arange(len(distinct.offsets) - 1, dtype=np.int32)
        return cls(_words(distinct, rows, rows.take(index)))  # `take` checks the bounds

    @classmethod
    def missing(cls, rows: int) -> Self:
        return cls.of_distinct(Strings.of([None]), np.zeros(rows, np.int32))

    def __len__(self) -> int:
        return len(self.words.text_of)

    def take(self, rows: Array | slice) -> TextColumn:
        text_of, *shared = self.words
        return TextColumn(Words(np.ascontiguousarray(text_of[rows]), *shared))

    def whole_words(self) -> tuple[Array, Array]:
        """The tokens that make up all of their text, and those distinct texts."""
        sizes = np.diff(self.words.bounds, axis=0)
        texts = np.repeat(np.arange(len(sizes)), sizes[:, FIRST_TOKEN])
        tokens = np.flatnonzero(self.words.tokens[:, PLACE] & 255 == sizes[texts, FIRST_BYTE])
        return tokens, texts[tokens]


@dataclass(slots=True)
class AdTexts:
    """The texts of impressions, real or proposed."""

    query: TextColumn
    title: TextColumn
    description: TextColumn

    def __post_init__(self) -> None:
        if not len(self.query) == len(self.title) == len(self.description):
            raise ValueError("query, title and description must have the same number of rows")

    @classmethod
    def of_frame(cls, frame: pl.DataFrame) -> Self:
        """From the columns `query`, `title` and `description`. An absent one is all missing."""
        columns = (
            TextColumn.of_column(frame[name].cast(pl.String))
            if name in frame
            else TextColumn.missing(len(frame))
            for name in cls.__match_args__
        )
        return cls(*columns)

    def __len__(self) -> int:
        return len(self.query)

    def take(self, rows: Array | slice) -> AdTexts:
        return AdTexts(self.query.take(rows), self.title.take(rows), self.description.take(rows))
