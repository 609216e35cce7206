"""JSON Lines to columns, with each bad line set aside."""

import json

import numpy as np

from clickloom_models.jit import Array
from clickloom_workers.events import json_syntax as syntax
from clickloom_workers.events.faults import NOT_UTF8, TOO_LARGE, Fault, Faults
from clickloom_workers.events.json_values import JsonValues, Values
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.limits import MAX_ADS, MAX_DEPTH, MAX_RECORD_BYTES, MAX_VALUES
from clickloom_workers.events.lines import invalid_utf8, line_bounds
from clickloom_workers.events.nested_fields import NestedFields
from clickloom_workers.events.records import Records

_FAULTS = {
    syntax.LARGE: TOO_LARGE,
    syntax.NOT_UTF8: NOT_UTF8,
    syntax.DEEP: Fault(
        "nested too deeply", f"the record nests past the limit of {MAX_DEPTH} levels. Flatten it."
    ),
    syntax.CROWDED: Fault(
        "too many values",
        f"the record has more than the limit of {MAX_VALUES:,} values. Drop the fields that are "
        f"not needed, and keep a request to {MAX_ADS} ads.",
    ),
    syntax.NOT_AN_OBJECT: Fault(
        "not a JSON object", "the record is not a JSON object. Write one {...} for each record."
    ),
}


class JsonLines:
    def __init__(self, layout: Layout) -> None:
        self.fields = NestedFields(layout)
        self._values = JsonValues(self.fields.use_of)

    def read(self, data: bytes) -> Records:
        """`data` ends with a newline. A record's number is its line's, from 0."""
        bounds = line_bounds(data)

        def line(number: int) -> bytes:
            return data[bounds[number] : bounds[number + 1]].rstrip(b"\r\n")[:MAX_RECORD_BYTES]

        numbers, values, faults = read_lines(self._values, data, bounds)
        columns, ad_counts, ads = self.fields.read(values)
        return Records(len(bounds) - 1, numbers, columns, faults, line, ad_counts, ads)


def read_lines(reader: JsonValues, data: bytes, bounds: Array) -> tuple[Array, Values, Faults]:
    """The lines that are records, their values, and the faults of the rest that are not blank."""
    states = np.full(len(bounds) - 1, syntax.RECORD, np.uint8)
    states[invalid_utf8(data, bounds)] = syntax.NOT_UTF8
    states[np.diff(bounds) > MAX_RECORD_BYTES + 1] = syntax.LARGE
    values = reader.read(data, bounds, states)
    faults = {
        line: _FAULTS.get(states[line]) or _syntax_fault(data[bounds[line] : bounds[line + 1]])
        for line in np.flatnonzero(states > syntax.BLANK).tolist()
    }
    return np.flatnonzero(states == syntax.RECORD), values, faults


def _syntax_fault(line: bytes) -> Fault:
    problem = ""
    try:
        json.loads(line.rstrip().decode("utf-8-sig"), strict=False, parse_int=str)
    except json.JSONDecodeError as error:
        problem = f": {error.msg.removesuffix(' at').lower()} at character {error.pos + 1}"
    return Fault("invalid JSON", f"the record is not valid JSON{problem}. Check its writer.")
