"""Finding a table's header, and our fields in it."""

import csv
from dataclasses import dataclass

from clickloom_models.errors import ClickloomError
from clickloom_workers.events.faults import quoted
from clickloom_workers.events.layouts import Layout, normalize_name
from clickloom_workers.events.limits import MAX_COLUMNS

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 50


@dataclass(frozen=True, slots=True)
class Header:
    names: list[str]
    delimiter: str
    # The lines up to its end, with any title above it.
    lines: int
    # The columns that each of our fields is read from.
    found: dict[str, list[int]]


def find_header(name: str, head: bytes, layout: Layout) -> Header:
    """Of the first lines and the usual delimiters, the pair that names most of our fields."""
    lines = head.decode("utf-8-sig", "replace").split("\n")[:_HEADER_WITHIN_LINES]
    if max(map(lines[0].count, _DELIMITERS)) >= MAX_COLUMNS:
        raise ClickloomError(
            f"{name} line 1 has more than the limit of {MAX_COLUMNS:,} columns. "
            "Drop the columns that are not needed."
        )
    candidates = [
        Header(names, delimiter, at + 1, _columns_of(names, layout))
        for at, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if 0 < line.count(delimiter) < MAX_COLUMNS
        for names in csv.reader(
            [line.replace("\r", " ")], delimiter=delimiter, skipinitialspace=True
        )
    ]
    if not candidates:
        raise ClickloomError(
            f"{name} is not JSON, Parquet or a table with a header: it starts with "
            f"{quoted(lines[0])}. If it is UTF-16 text, set input.encoding."
        )
    if not any(header.found for header in candidates):
        return max(candidates, key=lambda header: len(header.names))
    return max(candidates, key=lambda header: len(header.found))


def _columns_of(names: list[str], layout: Layout) -> dict[str, list[int]]:
    normalized: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        normalized.setdefault(normalize_name(name), []).append(at)
    found = {
        field: [at for path in paths for at in normalized.get(normalize_name(path), [])]
        for field, paths in layout.paths.items()
    }
    return {field: list(dict.fromkeys(at)) for field, at in found.items() if at and field != "ads"}
