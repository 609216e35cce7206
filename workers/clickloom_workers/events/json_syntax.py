"""Checking JSON Lines, and recording where the wanted values lie.

The columnar parsers need the keys beforehand, fail a whole buffer for one bad line, and recurse
without limit. The grammar is that of Python's lenient parser, which takes what other programs
write: NaN, Infinity, control characters in text, half an emoji.

Every line ends with a newline, which stops each loop here.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from clickloom_models.hashing import hash_bytes, mix
from clickloom_models.jit import Array, inline_kernel, kernel, load_word
from clickloom_workers.events.limits import MAX_DEPTH, MAX_VALUES

# What a line is.
RECORD, BLANK, INVALID, NOT_AN_OBJECT, DEEP, CROWDED, LARGE, NOT_UTF8 = range(8)
# What a value is. The bytes of a PLAIN one are its text.
NULL, PLAIN, ESCAPED, EXPONENT, OBJECT, LIST = range(6)
# A node is a path to wanted values. Its columns: whether its keys are entered, its items' node,
# and the node whose values are its rows.
HAS_KEYS, ITEMS, TABLE = range(3)
ROOT, UNWANTED = 0, -1
SEEN_SLOTS = 1 << 12

NEWLINE, SPACE, QUOTE, COMMA, COLON, BACKSLASH, OPEN_OBJECT, CLOSE_OBJECT = b'\n ",:\\{}'
# This bit turns a capital into a small letter, and a square bracket into a curly one.
LOWER = 0x20
_TAB, _RETURN, _MINUS, _PLUS, _POINT, _ZERO, _NINE, _E, _U = b"\t\r-+.09eu"
_ONES = np.uint64(0x0101010101010101)
_HIGHS = np.uint64(0x8080808080808080)
_FAULT = -1

# By the byte after a backslash, the byte meant.
UNESCAPED = np.zeros(256, np.uint8)
UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX_DIGITS = np.full(256, -1, np.int8)
_HEX_DIGITS[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_WORDS = np.frombuffer(b"true false null NaN Infinity ", np.uint8)
# By its first byte, where a word is in those.
_WORD_AT = np.full(256, -1, np.int8)
_WORD_AT[list(b"tfnNI")] = _, _, _NULL_AT, _, _INFINITY_AT = 0, 5, 11, 16, 20


@inline_kernel
def byte_at(data: Array, at: int) -> int:
    """With no test for a negative index."""
    return data[np.uint64(at)]


@inline_kernel
def _matches(word: np.uint64, byte: int) -> np.uint64:
    """Sets the high bit of the word's first byte that equals `byte`, and of none before it."""
    same = word ^ (_ONES * np.uint64(byte))
    return (same - _ONES) & ~same & _HIGHS


@inline_kernel
def skip_plain(data: Array, at: int) -> int:
    """Where the next quote, backslash or newline is."""
    while at + 8 <= len(data):
        word = load_word(data, at)
        found = _matches(word, QUOTE) | _matches(word, BACKSLASH) | _matches(word, NEWLINE)
        if found:
            return at + np.int64(trailing_zeros(found) >> np.uint64(3))  # type: ignore[return-value]
        at += 8
    while data[at] != QUOTE and data[at] != BACKSLASH and data[at] != NEWLINE:
        at += 1
    return at


@inline_kernel
def _skip_space(data: Array, at: int) -> int:
    byte = byte_at(data, at)
    while byte <= SPACE and byte in (SPACE, _TAB, _RETURN):
        at += 1
        byte = byte_at(data, at)
    return at


@inline_kernel
def _skip_digits(data: Array, at: int) -> int:
    while _ZERO <= byte_at(data, at) <= _NINE:
        at += 1
    return at


@inline_kernel
def escaped_unit(data: Array, at: int) -> int:
    """The number in the escape \\uXXXX that starts here, or a negative one."""
    if byte_at(data, at) != BACKSLASH or byte_at(data, at + 1) != _U:
        return _FAULT
    unit = 0
    for place in range(at + 2, at + 6):
        digit = _HEX_DIGITS[byte_at(data, place)]
        if digit < 0:
            return _FAULT
        unit = unit << 4 | digit
    return unit


@inline_kernel
def _skip_text(data: Array, at: int) -> tuple[int, int]:
    """From after the opening quote: where the closing one is, and the text's kind."""
    at, kind = skip_plain(data, at), PLAIN
    while byte_at(data, at) == BACKSLASH:
        kind = ESCAPED
        if escaped_unit(data, at) >= 0:
            at += 6
        elif UNESCAPED[byte_at(data, at + 1)]:
            at += 2
        else:
            return at, _FAULT
        if byte_at(data, at) != BACKSLASH:
            at = skip_plain(data, at)
    return at, kind if byte_at(data, at) == QUOTE else _FAULT


@inline_kernel
def skip_bare(data: Array, at: int) -> tuple[int, int, int]:
    """A number or a word: where it ends, where its text does (7.0 is 7), and its kind."""
    first = at + (byte_at(data, at) == _MINUS)
    stop = _skip_digits(data, first)
    if stop == first:
        word = _WORD_AT[byte_at(data, first)]
        if word < 0 or (first > at and word != _INFINITY_AT):
            return at, at, _FAULT
        kind = PLAIN if word < _NULL_AT else NULL
        while _WORDS[word] != SPACE:
            if byte_at(data, stop) != _WORDS[word]:
                return at, at, _FAULT
            stop, word = stop + 1, word + 1
        return stop, stop, kind
    if byte_at(data, first) == _ZERO:
        stop = first + 1
    text_stop = stop
    if byte_at(data, stop) == _POINT and _skip_digits(data, stop + 1) > stop + 1:
        text_stop = stop = _skip_digits(data, stop + 1)
        while byte_at(data, text_stop - 1) == _ZERO:
            text_stop -= 1
        text_stop -= byte_at(data, text_stop - 1) == _POINT
    if byte_at(data, stop) | LOWER == _E:
        first = stop + 1 + (byte_at(data, stop + 1) in (_MINUS, _PLUS))
        stop = _skip_digits(data, first)
        return stop, stop, EXPONENT if stop > first else _FAULT
    return stop, text_stop, PLAIN


@inline_kernel
def _is_new(seen: Array, key: np.int64) -> bool:
    for probe in range(16):
        at = (key + probe) & (SEEN_SLOTS - 1)
        if seen[at] == key:
            return False
        if seen[at] == 0:
            seen[at] = key
            break
    return True


@inline_kernel
def _find(known: Array, key: np.int64, first: int) -> int:
    """Keys mostly come in the order in which they were first met."""
    for row in range(first, len(known)):
        if known[row, 0] == key:
            return row
    for row in range(first):
        if known[row, 0] == key:
            return row
    return UNWANTED


@kernel
def scan(
    data: Array,
    bounds: Array,
    states: Array,
    nodes: Array,
    known: Array,
    seen: Array,
    tape: Array,
    new_keys: Array,
) -> tuple[int, int]:
    """Give each line its state, if that is still RECORD. Returns the rows used in both outputs.

    `known` has the (hash, node) of each wanted key. `tape` gets the (node, kind, start, stop) of
    each wanted value, and `new_keys` the (parent node, hash, start, stop) of keys not yet `seen`.
    """
    # For each open bracket: its closing one, its node, and its row of the tape.
    stack = np.empty((MAX_DEPTH, 3), np.int64)
    size = found = following = 0
    for line in range(len(states)):
        if states[line] != RECORD:
            continue
        at = bounds[line]
        if data[at] == 0xEF and data[at + 1] == 0xBB and data[at + 2] == 0xBF:
            at += 3
        at = first = _skip_space(data, at)
        size_before, state, node, depth, commas = size, INVALID, ROOT, 0, 0
        while True:
            start, byte, opens = at, byte_at(data, at), False
            if byte == QUOTE:
                stop, kind = _skip_text(data, at + 1)
                start, at = at + 1, stop + 1
            elif byte | LOWER == OPEN_OBJECT:
                if depth == MAX_DEPTH:
                    state = DEEP
                    break
                stack[depth, 0], stack[depth, 1], stack[depth, 2] = byte + 2, node, size
                stop, kind, opens = at, OBJECT if byte == OPEN_OBJECT else LIST, True
                at, depth = at + 1, depth + 1
            else:
                at, stop, kind = skip_bare(data, at)
            if kind == _FAULT:
                break
            if node != UNWANTED:
                row = np.uint64(size)
                tape[row, 0], tape[row, 1], tape[row, 2], tape[row, 3] = node, kind, start, stop
                size += 1

            at = _skip_space(data, at)
            while depth and byte_at(data, at) == stack[depth - 1, 0]:
                depth, opens = depth - 1, False
                if stack[depth, 1] != UNWANTED:
                    tape[stack[depth, 2], 3] = at + 1
                at = _skip_space(data, at + 1)
            if not depth:
                if data[at] == NEWLINE:
                    state = RECORD if data[first] == OPEN_OBJECT else NOT_AN_OBJECT
                break
            if not opens:
                if byte_at(data, at) != COMMA:
                    break
                at, commas = _skip_space(data, at + 1), commas + 1

            parent = stack[depth - 1, 1]
            if stack[depth - 1, 0] != CLOSE_OBJECT:
                node = UNWANTED if parent == UNWANTED else nodes[parent, ITEMS]
                continue
            if byte_at(data, at) != QUOTE:
                break
            stop, kind = _skip_text(data, at + 1)
            if kind == _FAULT:
                break
            node = UNWANTED
            if parent != UNWANTED and nodes[parent, HAS_KEYS]:
                key = np.int64(hash_bytes(data, at, stop) + mix(np.uint64(parent)))
                entry = _find(known, key, following)
                if entry != UNWANTED:
                    node, following = known[entry, 1], entry + 1
                elif _is_new(seen, key):
                    new_keys[found, 0], new_keys[found, 1] = parent, key
                    new_keys[found, 2], new_keys[found, 3] = at, stop + 1
                    found += 1
            at = _skip_space(data, stop + 1)
            if byte_at(data, at) != COLON:
                break
            at = _skip_space(data, at + 1)

        if state == INVALID:
            at = bounds[line]
            while data[at] <= SPACE and data[at] != NEWLINE:
                at += 1
            state = BLANK if data[at] == NEWLINE else INVALID
        states[line] = CROWDED if commas >= MAX_VALUES else state
        size = size if states[line] == RECORD else size_before
    return size, found
