"""The usual Protobuf messages to JSON, a batch at a time.

Writers send fields in the order of their numbers. Any other may need merging, and is declined.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from clickloom_models.jit import Array, inline_kernel, kernel
from clickloom_workers.events.json_syntax import CLOSE_OBJECT, COMMA, NEWLINE, OPEN_OBJECT
from clickloom_workers.events.json_values import Keys, Use
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.limits import MAX_DEPTH
from clickloom_workers.events.transcoding import (
    DECLINED,
    DETAIL,
    FIRST_LINK,
    NODE,
    NUMBER,
    STOP_LINK,
    TEXT_START,
    TEXT_STOP,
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

# Those from _STRING on are sent with their length. A _CHOICE is an enum or a bool.
_OTHER, _SIGNED, _UNSIGNED, _ZIGZAG, _CHOICE, _STRING, _TIME, _WRAPPER, _MESSAGE = range(9)
# A node's detail.
_REPEATED, _NARROW, _NEVER_ZERO = 1, 2, 4
_VARINT, _EIGHT_BYTES, _SIZED, _FOUR_BYTES = 0, 1, 2, 5
_OPEN_LIST, _CLOSE_LIST = b"[]"


def protobuf_kernel(
    descriptor: Any,
    layout: Layout,
    zeros_of: Callable[[Any], dict[str, Any]],
    names_of: Callable[[Any], dict[int, str | None]],
) -> Callable[[list[bytes]], list[bytes]]:
    """`zeros_of` gives a message's values for fields not sent, and `names_of` an enum's names."""
    program = Program(layout)

    def add_message(message: Any, keys: Keys, detail: int) -> int:
        node, links = program.add(_MESSAGE, detail), []
        for field in sorted(message.fields, key=lambda field: field.number):
            path = (*keys, field.name)
            if program.want(path, Use.TEXT) is not Want.NOTHING:
                links.append((field.number, add_field(field, path), key_text(field.name)))
        # The first link's text ends the object. Of a key given twice, the first counts.
        return program.link(node, [(0, 0, msgspec.json.encode(zeros_of(message))[1:-1]), *links])

    def add_field(field: Any, keys: Keys) -> int:
        detail, message = _REPEATED * field.is_repeated, field.message_type
        if field.is_repeated and program.want(keys, Use.ITEMS) is Want.PARTS:
            keys = (*keys, None)
        elif field.is_repeated and message:
            return program.add(_OTHER)
        if message is None:
            return add_scalar(field, detail | _NEVER_ZERO * (not (field.has_presence or detail)))
        if message.full_name == "google.protobuf.Timestamp":
            return program.add(_TIME, detail)
        if message.file.name == "google/protobuf/wrappers.proto":
            node = program.add(_WRAPPER, detail)
            return program.link(node, [(0, 0, b""), (1, add_scalar(message.fields[0], 0), b"")])
        is_plain = message.file.package != "google.protobuf" and not message.GetOptions().map_entry
        if is_plain and program.want(keys, Use.KEYS) is Want.PARTS:
            return add_message(message, keys, detail)
        return program.add(_OTHER)

    def add_scalar(field: Any, detail: int) -> int:
        if field.enum_type or field.type == field.TYPE_BOOL:
            names = names_of(field.enum_type) if field.enum_type else {0: False, 1: True}
            links = [(number, 0, msgspec.json.encode(name)) for number, name in names.items()]
            return program.link(program.add(_CHOICE, detail), links)
        types = {field.TYPE_STRING: _STRING, field.TYPE_INT32: _SIGNED, field.TYPE_INT64: _SIGNED}
        types |= dict.fromkeys((field.TYPE_UINT32, field.TYPE_UINT64), _UNSIGNED)
        types |= dict.fromkeys((field.TYPE_SINT32, field.TYPE_SINT64), _ZIGZAG)
        is_narrow = field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_UINT32)
        return program.add(types.get(field.type, _OTHER), detail | _NARROW * is_narrow)

    add_message(descriptor, (), 0)
    return program.runner(_transcode)


@inline_kernel
def _link_of(nodes: Array, links: Array, node: int, number: int, first: int) -> int:
    for link in range(first, nodes[node, STOP_LINK]):
        if links[link, NUMBER] == number:
            return link
    return DECLINED


@inline_kernel
def _put_number(
    number: int, nodes: Array, links: Array, node: int, text: Array, out: Array, size: int
) -> int:
    """The new size, or DECLINED."""
    type, detail = nodes[node, TYPE], nodes[node, DETAIL]
    if detail & _NEVER_ZERO and number == 0:
        return DECLINED
    if type == _CHOICE:
        link = _link_of(nodes, links, node, number, nodes[node, FIRST_LINK])
        return DECLINED if link == DECLINED else put_link(links, link, text, out, size)
    number = unzigzag(number) if type == _ZIGZAG else number
    if (type == _UNSIGNED and number < 0) or (detail & _NARROW and np.int32(number) != number):
        return DECLINED
    return put_whole(number, out, size)


@inline_kernel
def _put_time(data: Array, at: int, stop: int, out: Array, size: int) -> int:
    """Its microseconds. Gives the new size, or DECLINED."""
    seconds = nanos = 0
    if at < stop and data[at] == 1 << 3:
        seconds, at = read_varint(data, at + 1, stop)
    if 0 <= at < stop and data[at] == 2 << 3:
        nanos, at = read_varint(data, at + 1, stop)
    if at != stop or not (0 <= seconds < 1 << 40 and 0 <= nanos < 1 << 30):
        return DECLINED
    return put_whole(seconds * 1_000_000 + nanos // 1000, out, size)


@kernel
def _transcode(
    data: Array, stops: Array, nodes: Array, links: Array, text: Array, out: Array, bounds: Array
) -> None:
    # For each open message: its node, where it stops, and the link of its last wanted field.
    stack = np.empty((MAX_DEPTH, 3), np.int64)
    for message in range(len(stops)):
        at, depth = stops[message - 1] if message else 0, 0
        stack[0, 0], stack[0, 1], stack[0, 2] = 0, stops[message], nodes[0, FIRST_LINK]
        fits = has_room(out, bounds[message], text, 0, len(stops) - message)
        size = put_byte(OPEN_OBJECT, out, bounds[message]) if fits else DECLINED
        while depth >= 0 and at != DECLINED and size != DECLINED:
            parent, stop, last = stack[depth, 0], stack[depth, 1], stack[depth, 2]
            ending = nodes[parent, FIRST_LINK]
            in_list = last != ending and nodes[links[last, NODE], DETAIL] & _REPEATED != 0
            if not has_room(out, size, text, stop - at, len(stops) - message):
                break
            if at == stop:
                if nodes[parent, TYPE] == _MESSAGE:
                    size = put_byte(_CLOSE_LIST, out, size) if in_list else size
                    if last != ending and links[ending, TEXT_START] < links[ending, TEXT_STOP]:
                        size = put_byte(COMMA, out, size)
                    size = put_byte(CLOSE_OBJECT, out, put_link(links, ending, text, out, size))
                elif last == ending:
                    break
                depth -= 1
                continue

            tag, at = read_varint(data, at, stop)
            wire, number = tag & 7, 0
            if wire in (_VARINT, _SIZED):
                number, at = read_varint(data, at, stop)
            elif wire in (_EIGHT_BYTES, _FOUR_BYTES):
                number = 8 if wire == _EIGHT_BYTES else 4
            else:
                break
            if at == DECLINED or not 8 <= tag < 1 << 32:
                break
            start = at
            if wire != _VARINT:
                if not 0 <= number <= stop - at:
                    break
                at += number
            link = _link_of(nodes, links, parent, tag >> 3, last)
            if link == DECLINED:
                if _link_of(nodes, links, parent, tag >> 3, ending) != DECLINED:
                    break
                continue

            if link == last and not in_list:
                break
            node, stack[depth, 2] = links[link, NODE], link
            type, is_repeated = nodes[node, TYPE], nodes[node, DETAIL] & _REPEATED != 0
            size = put_byte(_CLOSE_LIST, out, size) if in_list and link != last else size
            size = put_byte(COMMA, out, size) if last != ending else size
            if link != last:
                size = put_link(links, link, text, out, size)
                size = put_byte(_OPEN_LIST, out, size) if is_repeated else size
            if type == _OTHER:
                break
            if type < _STRING and wire == _VARINT:
                size = _put_number(number, nodes, links, node, text, out, size)
            elif wire != _SIZED:
                break
            elif type == _STRING:
                size = put_string(data, start, at, out, size)
            elif type == _TIME:
                size = _put_time(data, start, at, out, size)
            elif type >= _WRAPPER and depth + 1 < MAX_DEPTH:
                size = put_byte(OPEN_OBJECT, out, size) if type == _MESSAGE else size
                depth += 1
                stack[depth, 0], stack[depth, 1], stack[depth, 2] = (
                    node,
                    at,
                    nodes[node, FIRST_LINK],
                )
                at = start
            elif type < _STRING and is_repeated and start < at:  # packed
                while start != at and size != DECLINED:
                    number, start = read_varint(data, start, at)
                    if start == DECLINED or not has_room(out, size, text, 0, len(stops) - message):
                        size = DECLINED
                    else:
                        size = _put_number(number, nodes, links, node, text, out, size)
                    size = size if start == at or size == DECLINED else put_byte(COMMA, out, size)
            else:
                break
        bounds[message + 1] = put_byte(NEWLINE, out, size if depth < 0 else bounds[message])
