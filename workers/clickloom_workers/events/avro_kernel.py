"""The usual Avro messages to JSON, a batch at a time."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from clickloom_models.jit import Array, inline_kernel, kernel
from clickloom_workers.events.json_syntax import CLOSE_OBJECT, COLON, COMMA, NEWLINE, OPEN_OBJECT
from clickloom_workers.events.json_values import Keys, Use
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.limits import MAX_DEPTH, MAX_VALUES
from clickloom_workers.events.transcoding import (
    DECLINED,
    DETAIL,
    FIRST_LINK,
    NODE,
    NUMBER,
    STOP_LINK,
    TYPE,
    Program,
    Want,
    has_room,
    key_text,
    put_byte,
    put_link,
    put_string,
    put_whole,
    read_varint,
    unzigzag,
)

# Those from _UNION on start with a varint. A _CONSTANT is a null, and a _FIXED is never written.
_OTHER, _CONSTANT, _FIXED, _BOOLEAN, _RECORD, _ARRAY, _MAP = range(7)
_UNION, _ENUM, _WHOLE, _TIME, _STRING, _UUID = range(7, 13)
_MICROSECONDS = {"timestamp-millis": 1000, "timestamp-micros": 1}
# Between these, a number of microseconds is read as one.
_FIRST_US, _LAST_US = 10**14, 10**17
_OPEN_LIST, _CLOSE_LIST, _HYPHEN = b"[]-"
_IS_HEX = np.isin(np.arange(256), list(b"0123456789abcdef"))


def avro_kernel(
    schema: Any, named: dict[str, Any], layout: Layout
) -> Callable[[list[bytes]], list[bytes]]:
    """For a schema that fastavro has parsed."""
    program, records = Program(layout), dict[tuple[str, Want], int]()

    def add(type: Any, keys: Keys, want: Want) -> int:
        if isinstance(type, list):
            union = program.add(_UNION)
            return program.link(union, [(0, add(each, keys, want), b"") for each in type])
        type = named.get(type, {"type": type}) if isinstance(type, str) else type
        kind = type["type"]
        if want is Want.PARTS and (keys or kind != "record"):
            offers = {"record": Use.KEYS, "array": Use.ITEMS}.get(kind, Use.TEXT)
            want = program.want(keys, offers)
        if kind in ("array", "map"):
            node = program.add(_ARRAY if kind == "array" else _MAP)
            inner = add(type["items" if kind == "array" else "values"], (*keys, None), want)
            return program.link(node, [(0, inner, b"")])
        if kind != "record":
            return _add_leaf(program, type, keys, want)
        if want is not Want.PARTS and (type["name"], want) in records:
            return records[type["name"], want]
        node, links = program.add(_RECORD), []
        records[type["name"], want] = node
        for field in type["fields"]:
            path = (*keys, field["name"])
            is_unread = want is Want.PARTS and program.want(path, Use.TEXT) is Want.NOTHING
            own = Want.NOTHING if is_unread else want
            links.append((int(is_unread), add(field["type"], path, own), key_text(field["name"])))
        return program.link(node, links)

    add(schema, (), Want.PARTS)
    return program.runner(_transcode)


def _add_leaf(program: Program, type: Any, keys: Keys, want: Want) -> int:
    kind, logical = type["type"], type.get("logicalType")
    if kind == "enum":
        symbols = [(0, 0, msgspec.json.encode(symbol)) for symbol in type["symbols"]]
        return program.link(program.add(_ENUM), symbols)
    if kind == "null":
        return program.link(program.add(_CONSTANT), [(0, 0, b"null")])
    if kind == "boolean":
        return program.link(program.add(_BOOLEAN), [(0, 0, b"false"), (0, 0, b"true")])
    if want is Want.NOTHING:
        if kind in ("float", "double", "fixed"):
            return program.add(_FIXED, {"float": 4, "double": 8}.get(kind) or type["size"])
        kind, logical = "string" if kind == "bytes" else kind, None
    if kind == "long" and logical in _MICROSECONDS and program.is_timestamp(keys):
        return program.add(_TIME, _MICROSECONDS[logical])
    usual = {"int": _WHOLE, "long": _WHOLE, "string": _STRING, "string uuid": _UUID}
    return program.add(usual.get(f"{kind} {logical}" if logical else kind, _OTHER))


@inline_kernel
def _is_plain_uuid(data: Array, start: int, stop: int) -> bool:
    plain = stop - start == 36
    for at in range(stop - start):
        byte = data[start + at]
        plain &= byte == _HYPHEN if at in (8, 13, 18, 23) else _IS_HEX[byte]
    return plain


@inline_kernel
def _read_long(data: Array, at: int, stop: int) -> tuple[int, int]:
    number, at = read_varint(data, at, stop)
    return unzigzag(number), at


@kernel
def _transcode(
    data: Array, stops: Array, nodes: Array, links: Array, text: Array, out: Array, bounds: Array
) -> None:
    """An unread field is written like any other, and then taken back."""
    # For each open value: its node, its next link or the items left in its block, and the size
    # to go back to after its present field, if that is unread.
    stack = np.empty((MAX_DEPTH, 3), np.int64)
    for message in range(len(stops)):
        at, stop = stops[message - 1] if message else 0, stops[message]
        size, node, depth, values = bounds[message], 0, 0, 0
        while at != DECLINED and node != DECLINED:
            type, first = nodes[node, TYPE], nodes[node, FIRST_LINK]
            choices, number, values = nodes[node, STOP_LINK] - first, 0, values + 1
            if type >= _UNION:
                number, at = _read_long(data, at, stop)
            elif type == _BOOLEAN:
                number, at = read_varint(data, at, min(at + 1, stop))
            fits = has_room(out, size + depth, text, stop - at, len(stops) - message)
            if at == DECLINED or not fits or values > MAX_VALUES:
                at = DECLINED
            elif type == _UNION and 0 <= number < choices:
                node = links[first + number, NODE]
                continue
            elif type in (_STRING, _UUID) and 0 <= number <= stop - at:
                size = put_string(data, at, at + number, out, size)
                is_read = type == _STRING or _is_plain_uuid(data, at, at + number)
                at = at + number if is_read else DECLINED
            elif type in (_CONSTANT, _BOOLEAN, _ENUM) and 0 <= number < choices:
                size = put_link(links, first + number, text, out, size)
            elif type == _WHOLE:
                size = put_whole(number, out, size)
            elif type == _TIME and _FIRST_US <= float(number) * nodes[node, DETAIL] < _LAST_US:
                size = put_whole(number * nodes[node, DETAIL], out, size)
            elif type == _FIXED and 0 <= nodes[node, DETAIL] <= stop - at:
                at += nodes[node, DETAIL]
            elif _RECORD <= type <= _MAP and depth < MAX_DEPTH:
                size = put_byte(_OPEN_LIST if type == _ARRAY else OPEN_OBJECT, out, size)
                stack[depth, 0], stack[depth, 1] = node, first if type == _RECORD else 0
                stack[depth, 2], depth = -1, depth + 1
            else:
                at = DECLINED

            node = DECLINED
            while depth and node == DECLINED and at != DECLINED:
                parent, place = stack[depth - 1, 0], stack[depth - 1, 1]
                type = nodes[parent, TYPE]
                size = size if stack[depth - 1, 2] < 0 else stack[depth - 1, 2]
                if type != _RECORD and place == 0:
                    place, at = _read_long(data, at, stop)
                    if place < 0:  # the block's size follows
                        place, at = -place, _read_long(data, at, stop)[1]
                if place == (nodes[parent, STOP_LINK] if type == _RECORD else 0):
                    size = put_byte(_CLOSE_LIST if type == _ARRAY else CLOSE_OBJECT, out, size)
                    depth -= 1
                    continue
                link = place if type == _RECORD else nodes[parent, FIRST_LINK]
                stack[depth - 1, 1] = place + 1 if type == _RECORD else place - 1
                stack[depth - 1, 2] = size if links[link, NUMBER] else -1
                if out[size - 1] != OPEN_OBJECT and out[size - 1] != _OPEN_LIST:
                    size = put_byte(COMMA, out, size)
                node, size = links[link, NODE], put_link(links, link, text, out, size)
                if type == _MAP:
                    number, at = _read_long(data, at, stop)
                    if at == DECLINED or not 0 <= number <= stop - at:
                        at = DECLINED
                    else:
                        size = put_byte(COLON, out, put_string(data, at, at + number, out, size))
                        at += number
        bounds[message + 1] = put_byte(NEWLINE, out, size if at == stop else bounds[message])
