"""Rows on their way to events: their text made tidy, and the faults of their records."""

import re
from collections.abc import Callable

import numpy as np
import polars as pl

from clickloom_models.jit import Array
from clickloom_workers.events.faults import Fault, Faults, quoted
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.limits import MAX_TEXT_BYTES
from clickloom_workers.events.records import UNSET
from clickloom_workers.events.texts import (
    BRACKETED,
    DECIMAL,
    NESTED,
    NO_TEXT,
    PADDED,
    arrow,
    given,
    join_lists,
    survey,
)

# An object in a cell, as JSON or as Python prints it; and an id that is any JSON.
_OBJECT = r"""^\{["'][^"']*["']:.*\}$"""
_JSON = r'^(\{\}|\[\]|\{".*": .*\}|\[["{].*\]|\[\d+(, \d+)*\])$'
# How a spreadsheet or a data frame writes a long number, without its last digits.
_ROUNDED = r"^-?\d(([.,]\d+)?[eE]\+\d\d|\.\d+E\d\d?)$"
WHOLE_FLOAT = r"^(-?\d+)\.0+$"
_NOT_TEXT = "object or list in place of text"


class Rows:
    def __init__(self, columns: dict[str, pl.Series], numbers: Array, faults: Faults) -> None:
        self.columns, self.numbers, self.faults = columns, numbers, faults
        self.size = len(numbers)
        self.ordinals = np.zeros(self.size, np.int64)  # each row's place in its request
        # What `tidy` found: values that are faults if their field is used, and ids such as 7.0.
        self.bad_values: list[tuple[str, int, Fault]] = []
        self.float_ids: list[str] = []

    def has(self, *names: str) -> Array:
        """The rows that have any of these fields."""
        found = np.zeros(self.size, np.bool_)
        for name in self.columns.keys() & names:
            found |= given(self.columns[name], self.size)
        return found

    def get(self, name: str) -> pl.Series:
        return self.columns[name] if name in self.columns else NO_TEXT.clear(self.size)

    def coded(self, name: str, code: Callable[[str], int], missing: int) -> Array:
        """For a field with few distinct values: `code` is called once for each."""
        if name not in self.columns:
            return np.full(self.size, missing)
        found = arrow(self.columns[name]).dictionary_encode(null_encoding="encode")
        codes = [missing if text is None else code(text) for text in found.dictionary.to_pylist()]
        return np.array(codes, np.int64)[found.indices.to_numpy()]

    def unset(self, name: str) -> Array:
        return self.get(name).eq_missing(UNSET).to_numpy()

    def reject(self, rows: Array, cause: str, detail: str, field: str | None = None) -> None:
        """With `field`, the message starts with that field's value."""
        for row in np.flatnonzero(rows).tolist():
            where = f"in ad {self.ordinals[row]}, " if self.ordinals[row] else ""
            value = f"{field} is {quoted(self.columns[field][row])}, " if field else ""
            self.faults.setdefault(int(self.numbers[row]), Fault(cause, where + value + detail))

    def reject_bad_value(self, row: int, fault: Fault) -> None:
        """One message names all of a record's objects, so that they can be mapped at once."""
        first = self.faults.setdefault(number := int(self.numbers[row]), fault)
        if first.cause == fault.cause == _NOT_TEXT and fault.detail[:8] not in first.detail:
            self.faults[number] = Fault(first.cause, f"{first.detail} Also, {fault.detail}")

    def tidy(self, layout: Layout, attributes: tuple[str, ...]) -> None:
        """Strip the values and make empty ones null."""
        for name, column in sorted(self.columns.items()):
            longest, empty, found = survey(column)
            is_id = name.endswith("_id")
            if longest > MAX_TEXT_BYTES:
                over = (column.str.len_bytes() > MAX_TEXT_BYTES).fill_null(False)
                detail = f"{name} is longer than the limit of {MAX_TEXT_BYTES >> 10} KiB. Cut it."
                self.bad_values += [
                    (name, row, Fault("text too long", detail)) for row in over.arg_true()
                ]
                column = column.set(over, None)
            if found & PADDED:
                column = column.str.strip_chars()
            if found & BRACKETED:
                pattern = f"^{NESTED}|{_OBJECT}" + (f"|{_JSON}" if is_id else "")
                nested = column.str.contains(pattern).arg_true()
                self.bad_values += [
                    (name, row, _nested(name, column[row], layout)) for row in nested
                ]
            if found & (PADDED | BRACKETED) and name in attributes:
                column = join_lists(column)
            if found & DECIMAL and is_id:
                rounded = column.str.contains(_ROUNDED).arg_true()
                self.bad_values += [(name, row, _rounded(name, column[row])) for row in rounded]
                self.float_ids.append(name)
            if found & (PADDED | BRACKETED) or empty > column.null_count():
                column = column.replace("", None)
            self.columns[name] = column


def _nested(field: str, value: str, layout: Layout) -> Fault:
    value, path = value.removeprefix(NESTED), (*layout.paths[field], field)[0]
    part = key[1] if (key := re.match(r"""\[?\{["']([\w$]+)""", value)) else "0"
    advice = (
        f'Name a part of it, as in input.fields.{field} = "{path}.{part}", or leave it out with "".'
    )
    return Fault(_NOT_TEXT, f"{field} is {quoted(value)}, not one value. {advice}")


def _rounded(field: str, value: str) -> Fault:
    advice = "Export it again, with that column as text."
    return Fault("id has lost digits", f"{field} is {quoted(value)}, a rounded number. {advice}")
