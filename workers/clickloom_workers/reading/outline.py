"""A look at JSON's brackets and quotes, for what the parser must be told before it starts.

The parser needs the keys, fails a whole buffer for one bad line, and recurses without limit.
"""

import numpy as np

from clickloom_models.hashing import hash_bytes, mix
from clickloom_models.jit import Array, kernel, load_word, step
from clickloom_workers.reading.limits import MAX_DEPTH, MAX_VALUES

PLAIN, BLANK, SUSPECT, DEEP, CROWDED = range(5)
SEEN_SLOTS = 1 << 12

_NEWLINE, _SPACE, _QUOTE, _COMMA, _COLON, _BACKSLASH = b'\n ",:\\'
_OPEN_OBJECT, _CLOSE_OBJECT, _D, _U, _EIGHT, _PLUS = b"{}du8+"
# This bit turns a capital into a small letter, and a square bracket into a curly one.
_LOWER = 0x20
_ONES = np.uint64(0x0101010101010101)
_HIGHS = np.uint64(0x8080808080808080)


@step
def _marks(word: np.uint64, byte: int) -> np.uint64:
    """Sets the high bit of the word's first byte that equals `byte`, and of none before it."""
    same = word ^ (_ONES * np.uint64(byte))
    return (same - _ONES) & ~same & _HIGHS


@step
def _skip_text(data: Array, at: int) -> int:
    """Where the next quote, backslash or newline is."""
    while at + 8 <= len(data):
        word = load_word(data, at)
        marks = _marks(word, _QUOTE) | _marks(word, _BACKSLASH) | _marks(word, _NEWLINE)
        if marks:
            before = ((marks - np.uint64(1)) & ~marks & _HIGHS) >> np.uint64(7)
            return at + np.int64((before * _ONES) >> np.uint64(56))  # type: ignore[return-value]
        at += 8
    while data[at] != _QUOTE and data[at] != _BACKSLASH and data[at] != _NEWLINE:
        at += 1
    return at


@step
def _is_half_pair(data: Array, at: int) -> bool:
    """Whether the escape here is a surrogate with no escape beside it, which would read as NUL."""
    if at + 7 > len(data) or data[at + 1] != _U or data[at + 2] | _LOWER != _D:
        return False
    if data[at + 3] < _EIGHT:
        return False
    return data[at + 6] != _BACKSLASH and (at < 6 or data[at - 6] != _BACKSLASH)


@step
def _is_new(seen: Array, key: np.uint64) -> bool:
    slot = np.int64(key >> np.uint64(1))
    for probe in range(16):
        at = (slot + probe) & (SEEN_SLOTS - 1)
        if seen[at] == key:
            return False
        if seen[at] == 0:
            seen[at] = key
            break
    return True


@kernel
def outline(data: Array, seen: Array, ends: Array, states: Array, keys: Array) -> int:
    """Give each line's end and state, and the (start, stop, level) of keys that are not in `seen`.

    `data` ends with a newline. Returns the number of keys.
    """
    lines = found = at = 0
    while at < len(data):
        state = BLANK
        depth = level = start = stop = commas = 0
        while data[at] != _NEWLINE:
            byte = data[at]
            if depth <= 0 and byte > _SPACE and state != DEEP:
                state = PLAIN if state == BLANK and byte == _OPEN_OBJECT else SUSPECT
            if byte == _QUOTE:
                start = at
                at = _skip_text(data, at + 1)
                while data[at] == _BACKSLASH:
                    if state == PLAIN and _is_half_pair(data, at):
                        state = SUSPECT
                    at = _skip_text(data, at + (1 if data[at + 1] == _NEWLINE else 2))
                if data[at] == _NEWLINE:
                    break
                stop = at + 1
            elif byte == _COLON and start < stop:
                if _is_new(seen, mix(hash_bytes(data, start, stop) + np.uint64(level))):
                    keys[found, 0], keys[found, 1], keys[found, 2] = start, stop, level
                    found += 1
                start = stop
            elif byte == _COMMA:
                commas += 1
            elif byte == _PLUS and state == PLAIN:
                # The parser would make up the last digits of 1.2e+18.
                state = SUSPECT
            elif byte | _LOWER == _OPEN_OBJECT:
                depth += 1
                level += byte == _OPEN_OBJECT
                if depth > MAX_DEPTH:
                    state = DEEP
            elif byte | _LOWER == _CLOSE_OBJECT:
                depth -= 1
                level -= byte == _CLOSE_OBJECT
            at += 1
        at += 1
        ends[lines] = at
        if commas >= MAX_VALUES:
            state = CROWDED
        states[lines] = SUSPECT if depth and state == PLAIN else state
        lines += 1
    return found


@kernel
def break_into_lines(data: Array, record_depth: int, state: Array, out: Array) -> int:
    """Copy JSON with one record a line, for an array (`record_depth` 1) or indented objects (0).

    `state` carries four flags between chunks: depth, in text, after a backslash, line begun.
    Returns the number of bytes written.
    """
    depth, in_text, escaped = state[0], state[1], state[2]
    size = 0
    for byte in data:
        keep, ends = True, False
        if in_text:
            in_text = escaped or byte != _QUOTE
            escaped = not escaped and byte == _BACKSLASH
        elif byte | _LOWER == _OPEN_OBJECT:
            keep = depth >= record_depth or byte == _OPEN_OBJECT
            depth += 1
        elif byte | _LOWER == _CLOSE_OBJECT:
            keep = depth > record_depth or byte == _CLOSE_OBJECT
            depth = max(depth - 1, 0)
            ends = keep and depth <= record_depth
        elif byte == _COMMA and depth <= record_depth:
            keep = False
            ends = state[3] != 0
        else:
            keep = byte > _SPACE
            in_text = byte == _QUOTE
        if keep:
            out[size] = _SPACE if byte == _NEWLINE else byte
            size += 1
            state[3] = 1
        if ends:
            out[size] = _NEWLINE
            size += 1
            state[3] = 0
    state[0], state[1], state[2] = depth, in_text, escaped
    return size
