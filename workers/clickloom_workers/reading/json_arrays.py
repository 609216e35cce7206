"""A JSON array, or objects one after another, as JSON Lines."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from clickloom_workers.events.limits import MAX_RECORD_BYTES

# A list on the first line, with an object on the next, is a bad record in JSON Lines.
_ARRAY_OR_INDENTED = re.compile(
    rb'(?!\s*+\[.*\]\s*\n\{)\s*+\[\s*(?:[{\]]|null)|\s*\{[ \t\r]*\n\s*"'
)
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_SPACES = re.compile(rb'("(?:[^"\\]|\\.)*+")|\s+')
_find_end = json.JSONDecoder(strict=False, object_pairs_hook=len).raw_decode


def needs_line_breaks(head: bytes) -> bool:
    """Whether a file that starts so is JSON, but not with one record on each line."""
    with suppress(ValueError, RecursionError):
        line = head.lstrip().partition(b"\n")[0].decode(errors="replace")
        if line[:1] == "{" and line[_find_end(line)[1] :].lstrip(" ,")[:1] == "{":
            return True
    return bool(_ARRAY_OR_INDENTED.match(head))


def one_record_a_line(blocks: Iterator[str]) -> Iterator[bytes]:
    """Raises EOFError where it is not JSON, since the next record cannot be found."""
    text, block = "", " "
    while block:
        text, at, lines = text + (block := next(blocks, "")), 0, []
        while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            try:
                end = _find_end(text, at)[1]
            except (ValueError, RecursionError) as error:
                if block and len(text) - at <= 4 * MAX_RECORD_BYTES:
                    break
                raise EOFError(
                    f"{str(error).partition(': line')[0]}, in the record {text[at : at + 60]!r}"
                ) from None
            record, at = text[at:end].encode(errors="surrogateescape"), end
            try:
                lines.append(msgspec.json.format(record, indent=-1))
            except ValueError:
                lines.append(_SPACES.sub(rb"\1", record).replace(b"\n", b" "))
        text = text[at:]
        yield b"\n".join([*lines, b""])
