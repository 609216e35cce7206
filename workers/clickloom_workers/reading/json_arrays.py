"""A JSON array, or objects one after another, as JSON Lines."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import msgspec

from clickloom_workers.events.limits import MAX_RECORD_BYTES

# A list on the first line, with an object on the next, is a bad record in JSON Lines.
_ARRAY_OR_INDENTED = re.compile(
    rb'(?!\s*+\[.*\]\s*\n\{)\s*+\[\s*(?:[{\]]|null)|\s*\{[ \t\r]*\n\s*"'
)
_BETWEEN = re.compile(r"(?:[\s,]|\]\s*\[?)*")
_STRING = r'"(?:[^"\\]|\\.)*+"'
_SPACES = re.compile(rf"({_STRING})|\s+".encode())
_MARKS = re.compile(rf"{_STRING}?|[][{{}},]")
_find_end = json.JSONDecoder(strict=False, object_pairs_hook=len).raw_decode


def needs_line_breaks(head: bytes) -> bool:
    """Whether a file that starts so is JSON, but not with one record on each line."""
    lines = head.decode(errors="replace").strip().split("\n")[:2]
    with suppress(ValueError, RecursionError):
        if all(x[:1] == "{" == x[_find_end(x)[1] :].lstrip(" ,")[:1] for x in lines):
            return True
    return bool(_ARRAY_OR_INDENTED.match(head))


def one_record_a_line(blocks: Iterator[str]) -> Iterator[bytes]:
    text = last = next(blocks).lstrip("\ufeff \t\r\n")
    closing, text = "]" if text[0] == "[" else "}", text.removeprefix("[")
    for block in chain(blocks, [""]):
        text, last, at, lines = text + block, block.strip() or last, 0, []
        while end := _end_of(text, at := _BETWEEN.match(text, at).end()):  # type: ignore[union-attr]
            record, at = text[at:end].encode(errors="surrogateescape"), end
            try:
                lines.append(msgspec.json.format(record, indent=-1))
            except ValueError, RecursionError:
                lines.append(_SPACES.sub(rb"\1", record).replace(b"\n", b" "))
        if len(text := text[at:]) > 4 * MAX_RECORD_BYTES:
            break
        yield b"\n".join([*lines, b""])
    if text or not last.rstrip(", \t\r\n").endswith(closing):
        raise EOFError("its brackets do not close")


def _end_of(text: str, start: int) -> int:
    """0 if the record goes on. One that is not a valid object ends where its brackets close."""
    with suppress(ValueError, RecursionError):
        if text.startswith("{", start):
            return _find_end(text, start)[1]
    depth = 0
    for mark in _MARKS.finditer(text, start):
        if not depth and mark[0] in ",]":
            return mark.start()
        if not (depth := depth + (mark[0] in "[{") - (mark[0] in "]}")) and mark[0] in "]}":
            return mark.end()
    return 0
