"""A JSON array, or indented objects, as JSON Lines."""

import codecs
from collections.abc import Iterator
from itertools import chain

import numpy as np

from clickloom_models.jit import Array, kernel
from clickloom_workers.events.json_syntax import (
    BACKSLASH,
    CLOSE_OBJECT,
    COMMA,
    LOWER,
    NEWLINE,
    OPEN_OBJECT,
    QUOTE,
    SPACE,
)


def one_record_a_line(blocks: Iterator[bytes], *, is_array: bool) -> Iterator[bytes]:
    state = np.zeros(4, np.int64)
    for block in chain([next(blocks).removeprefix(codecs.BOM_UTF8)], blocks):
        out = np.empty(2 * len(block), np.uint8)
        size = _break_into_lines(np.frombuffer(block, np.uint8), int(is_array), state, out)
        yield out[:size].tobytes()
    if state[0]:
        raise EOFError("its brackets do not close")


@kernel
def _break_into_lines(data: Array, record_depth: int, state: Array, out: Array) -> int:
    """Copy JSON with one record a line, for an array (`record_depth` 1) or indented objects (0).

    `state` carries four flags between chunks: depth, in text, after a backslash, line begun.
    Returns the number of bytes written.
    """
    depth, in_text, escaped = state[0], state[1], state[2]
    size = 0
    for byte in data:
        keep, ends = True, False
        if in_text:
            in_text = escaped or byte != QUOTE
            escaped = not escaped and byte == BACKSLASH
        elif byte | LOWER == OPEN_OBJECT:
            keep = depth >= record_depth or byte == OPEN_OBJECT
            depth += 1
        elif byte | LOWER == CLOSE_OBJECT:
            keep = depth > record_depth or byte == CLOSE_OBJECT
            depth = max(depth - 1, 0)
            ends = keep and depth <= record_depth
        elif byte == COMMA and depth <= record_depth:
            keep = False
            ends = state[3] != 0
        else:
            keep = byte > SPACE
            in_text = byte == QUOTE
        if keep:
            out[size] = SPACE if byte == NEWLINE else byte
            size += 1
            state[3] = 1
        if ends:
            out[size] = NEWLINE
            size += 1
            state[3] = 0
    state[0], state[1], state[2] = depth, in_text, escaped
    return size
