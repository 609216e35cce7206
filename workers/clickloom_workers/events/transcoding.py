"""What the Avro and Protobuf kernels share. Each writes the wanted fields of messages as JSON.

They handle only the usual types. A message with any other wanted value, or with any fault, is
*declined*, and left to the format's own library.
"""

from collections.abc import Callable
from enum import Enum, auto

import msgspec
import numpy as np

from clickloom_models.jit import Array, inline_kernel
from clickloom_workers.events.json_syntax import BACKSLASH, QUOTE, byte_at
from clickloom_workers.events.json_values import Keys, Use
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.lines import invalid_utf8
from clickloom_workers.events.nested_fields import NestedFields, spells

# The columns of a node, which is a type at one place in the schema. Its links are its fields,
# branches, symbols or items.
TYPE, DETAIL, FIRST_LINK, STOP_LINK = range(4)
# The columns of a link. Its text is a key or a value, in JSON.
NUMBER, NODE, TEXT_START, TEXT_STOP = range(4)
# In place of a position in the input.
DECLINED = -1

_MINUS, _ZERO = b"-0"
_POWERS = 10 ** np.arange(19, dtype=np.uint64)
_ESCAPES = np.zeros(256, np.uint8)
_ESCAPES[list(b'"\\\n\r')] = list(b'"\\nr')
# For brackets, quotes and the digits of a number.
_SLACK_BYTES = 32
# Of a schema's names and symbols, what one message is given room for.
_USUAL_TEXT_BYTES = 4096


class Want(Enum):
    NOTHING = auto()
    PARTS = auto()
    ALL = auto()


class Program:
    """A schema as tables."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._fields = layout, NestedFields(layout)
        self._nodes: list[list[int]] = []
        self._links: list[tuple[int, int, int, int]] = []
        self._text = b""

    def want(self, keys: Keys, entered_by: Use) -> Want:
        """`entered_by` is what a value of this type offers: its keys, its items, or only text."""
        use = self._fields.use_of(keys)
        if use & entered_by & ~Use.TEXT:
            return Want.PARTS
        return Want.ALL if use else Want.NOTHING

    def is_timestamp(self, keys: Keys) -> bool:
        return any(spells(path, keys) for path in self._layout.paths["timestamp"])

    def add(self, type: int, detail: int = 0) -> int:
        self._nodes.append([type, detail, 0, 0])
        return len(self._nodes) - 1

    def link(self, node: int, links: list[tuple[int, int, bytes]]) -> int:
        """Each has a number, a node and a text."""
        self._nodes[node][FIRST_LINK:] = len(self._links), len(self._links) + len(links)
        for number, target, text in links:
            self._links.append((number, target, len(self._text), len(self._text) + len(text)))
            self._text += text
        return node

    def runner(self, kernel: Callable[..., None]) -> Callable[[list[bytes]], list[bytes]]:
        """From payloads to JSON, which is empty for those declined. The root is node 0."""
        nodes, links = (np.array(e, np.int64).reshape(-1, 4) for e in (self._nodes, self._links))
        text = np.frombuffer(self._text + b" ", np.uint8)

        def run(payloads: list[bytes]) -> list[bytes]:
            data = np.frombuffer(b"".join(payloads), np.uint8)
            stops = np.fromiter(map(len, payloads), np.int64, len(payloads)).cumsum()
            each = min(len(text), _USUAL_TEXT_BYTES) + 2 * _SLACK_BYTES
            room = 8 * len(data) + 2 * len(text) + each * (len(payloads) + 1)
            out, bounds = np.empty(room, np.uint8), np.zeros(len(payloads) + 1, np.int64)
            kernel(data, stops, nodes, links, text, out, bounds)
            written = out[: bounds[-1]].tobytes()
            lines = written.split(b"\n")[:-1]
            for line in invalid_utf8(written, bounds):
                lines[line] = b""
            return lines

        return run


def key_text(name: str) -> bytes:
    return msgspec.json.encode(name) + b":"


@inline_kernel
def has_room(out: Array, size: int, text: Array, bytes_left: int, lines_left: int) -> bool:
    """For any one key and value, and for the end of each line."""
    return size + len(text) + 2 * bytes_left + _SLACK_BYTES + lines_left < len(out)


@inline_kernel
def read_varint(data: Array, at: int, stop: int) -> tuple[int, int]:
    """Its 64 bits, and where it ends."""
    number = 0
    for shift in range(0, 64, 7):
        if not 0 <= at < stop:
            break
        byte, at = byte_at(data, at), at + 1
        number |= (byte & 127) << shift
        if byte < 128:
            return number, at
    return 0, DECLINED


@inline_kernel
def unzigzag(number: int) -> int:
    return (number >> 1 & 0x7FFF_FFFF_FFFF_FFFF) ^ -(number & 1)


@inline_kernel
def put_byte(byte: int, out: Array, size: int) -> int:
    out[np.uint64(size)] = byte
    return size + 1


@inline_kernel
def put_link(links: Array, link: int, text: Array, out: Array, size: int) -> int:
    at, stop = links[link, TEXT_START], links[link, TEXT_STOP]
    while at < stop:
        at, size = at + 1, put_byte(byte_at(text, at), out, size)
    return size


@inline_kernel
def put_whole(number: int, out: Array, size: int) -> int:
    if number < 0:
        size = put_byte(_MINUS, out, size)
    rest, digits = np.uint64(-number if number < 0 else number), 1
    while digits < 19 and rest >= _POWERS[digits]:
        digits += 1
    for at in range(size + digits - 1, size - 1, -1):
        out[at], rest = np.uint64(_ZERO) + rest % np.uint64(10), rest // np.uint64(10)
    return size + digits


@inline_kernel
def put_string(data: Array, start: int, stop: int, out: Array, size: int) -> int:
    size = put_byte(QUOTE, out, size)
    for at in range(start, stop):
        byte = byte_at(data, at)
        if _ESCAPES[byte]:
            byte, size = _ESCAPES[byte], put_byte(BACKSLASH, out, size)
        size = put_byte(byte, out, size)
    return put_byte(QUOTE, out, size)
