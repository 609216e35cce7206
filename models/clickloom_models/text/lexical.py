"""How much of the query an ad repeats (Lee and Hu, section 3).

For each of title, description and URL: how many of the query's words it holds, their share of the
query's words, and the share of the query's three-byte sequences that it holds. A URL runs words
together, so there a word counts wherever its letters appear.
"""

import numpy as np

from clickloom_models.jit import Array, inline_kernel, kernel, load_word
from clickloom_models.text.tokens import (
    FIRST_BYTE,
    FIRST_TOKEN,
    HASH,
    PLACE,
    AdTexts,
    TextColumn,
    Words,
)

LEXICAL_FEATURES = (
    "query_words",
    "query_characters",
    *(
        f"{part}_{measure}"
        for part in ("title", "description", "url")
        for measure in ("word_overlap", "word_share", "character_overlap")
    ),
)
_FEATURES = len(LEXICAL_FEATURES)
_MAX_TRIGRAMS = 256  # of one query
_SLOT_BITS = 11
_SLOTS = 1 << _SLOT_BITS


@inline_kernel
def _trigram(letters: Array, at: int) -> int:
    return int(np.int64(load_word(letters, at)) & 0xFFFFFF) + 1


@inline_kernel
def _slot(trigrams: Array, trigram: int) -> int:
    slot = (trigram * 0x9E3779B1 >> (32 - _SLOT_BITS)) & (_SLOTS - 1)
    while trigrams[slot] != 0 and trigrams[slot] != trigram:
        slot = (slot + 1) & (_SLOTS - 1)
    return slot


@inline_kernel
def _index_query(query: Words, text: int, trigrams: Array, filled: Array, count: int) -> int:
    """Replace the `count` trigrams in the table with those inside this query's words."""
    for at in range(count):
        trigrams[filled[at]] = 0
    count = 0
    for token in range(query.bounds[text, FIRST_TOKEN], query.bounds[text + 1, FIRST_TOKEN]):
        start, size = query.tokens[token, PLACE] >> 8, query.tokens[token, PLACE] & 255
        for at in range(start, start + size - 2):
            trigram = _trigram(query.letters, at)
            slot = _slot(trigrams, trigram)
            if trigrams[slot] == 0 and count < _MAX_TRIGRAMS:
                trigrams[slot], filled[count] = trigram, slot
                count += 1
    return count


@inline_kernel
def _shared_trigrams(part: Words, text: int, trigrams: Array, seen_in: Array, text_id: int) -> int:
    shared = 0
    for at in range(part.bounds[text, FIRST_BYTE], part.bounds[text + 1, FIRST_BYTE] - 2):
        slot = _slot(trigrams, _trigram(part.letters, at))
        if trigrams[slot] != 0 and seen_in[slot] != text_id:
            seen_in[slot] = text_id
            shared += 1
    return shared


@inline_kernel
def _has_word(part: Words, text: int, word: int) -> bool:
    found = False
    for token in range(part.bounds[text, FIRST_TOKEN], part.bounds[text + 1, FIRST_TOKEN]):
        found |= part.tokens[token, HASH] == word
    return found


@inline_kernel
def _has_letters(part: Words, text: int, letters: Array, place: int) -> bool:
    start, size = place >> 8, place & 255
    for at in range(part.bounds[text, FIRST_BYTE], part.bounds[text + 1, FIRST_BYTE] - size + 1):
        same = 0
        while same < size and part.letters[at + same] == letters[start + same]:
            same += 1
        if same == size:
            return True
    return False


@inline_kernel
def _measure_query(query: Words, text: int) -> tuple[int, int]:
    """Words between spaces, stop words included, and characters."""
    words, characters = 1, 0
    for at in range(query.bounds[text, FIRST_BYTE], query.bounds[text + 1, FIRST_BYTE]):
        words += query.letters[at] == 32
        characters += query.letters[at] & 0xC0 != 0x80
    return words, characters


@inline_kernel
def _fill(query: Words, parts: tuple[Words, ...], scratch: Array, values: Array) -> None:
    trigrams, seen_in, filled = scratch[0], scratch[1], scratch[2]
    for slot in range(_SLOTS):
        trigrams[slot], seen_in[slot] = 0, -1
    indexed, count, words, characters = -1, 0, 0, 0
    for row in range(len(query.text_of)):
        asked = query.text_of[row]
        if asked != indexed:
            indexed, count = asked, _index_query(query, asked, trigrams, filled, count)
            words, characters = _measure_query(query, asked)
        for feature in range(_FEATURES):
            values[feature, row] = np.nan
        if characters > 0:
            values[0, row], values[1, row] = words, characters
        first, last = query.bounds[asked, FIRST_TOKEN], query.bounds[asked + 1, FIRST_TOKEN]
        for number in range(3):
            part = parts[number]
            text = part.text_of[row]
            if first == last or part.bounds[text, FIRST_BYTE] == part.bounds[text + 1, FIRST_BYTE]:
                continue
            overlap = 0
            for token in range(first, last):
                if number == 2:
                    overlap += _has_letters(part, text, query.letters, query.tokens[token, PLACE])
                else:
                    overlap += _has_word(part, text, query.tokens[token, HASH])
            share = overlap / (last - first)
            shared = _shared_trigrams(part, text, trigrams, seen_in, 3 * row + number)
            values[2 + 3 * number, row], values[3 + 3 * number, row] = overlap, share
            values[4 + 3 * number, row] = shared / count if count else share


@kernel
def _lexical(query: Words, title: Words, description: Words, url: Words) -> Array:
    values = np.empty((_FEATURES, len(query.text_of)), np.float32)
    _fill(query, (title, description, url), np.empty((3, _SLOTS), np.int32), values)
    return values


def lexical_features(texts: AdTexts, urls: TextColumn) -> Array:
    """float32 [feature, row], in the order of `LEXICAL_FEATURES`; NaN where a text is missing."""
    if len(urls) != len(texts):
        raise ValueError("urls and texts must have the same number of rows")
    return _lexical(texts.query.words, texts.title.words, texts.description.words, urls.words)
