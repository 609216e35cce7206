"""The entity rows of an online request, as columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from feast.protos.feast.types.Value_pb2 import Value
from feast.type_map import feast_value_type_to_python_type

from clickloom_featurestore.storage.keys import as_text
from clickloom_models.errors import ClickloomError

EntityRows = list[dict[str, Any]] | Mapping[str, Any]


class NullKeyError(ClickloomError, TypeError):
    """Stock Feast raises a TypeError too."""


def to_columns(rows: EntityRows) -> dict[str, list[Any]]:
    """Ragged rows are refused in Feast's words."""
    if isinstance(rows, list):
        names = rows[0].keys()
        try:
            if len(set(map(len, rows))) == 1:
                return {name: [row[name] for row in rows] for name in names}
        except KeyError:
            pass
        raise ValueError("All entity_rows must have the same keys.")
    columns = {
        name: list(values if isinstance(values, Sequence) else values.val)
        for name, values in rows.items()
    }
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError("All entity rows must have the same columns.")
    return columns


def is_text(values: list[Any]) -> bool:
    return set(map(type, values)) == {str}


def to_texts(name: str, values: list[Any], *, optional: bool) -> list[str]:
    if is_text(values):
        return values
    plain = [feast_value_type_to_python_type(v) if isinstance(v, Value) else v for v in values]
    nulls = (row for row, value in enumerate(plain) if value is None or value != value)
    if not optional and (row := next(nulls, None)) is not None:
        raise NullKeyError(f'{name} is null in entity row {row}. Pass "" for one that is unknown.')
    return [_to_text(name, row, value) for row, value in enumerate(plain)]


def _to_text(name: str, row: int, value: Any) -> str:
    if isinstance(value, float | np.floating) and abs(np.spacing(value)) > 1:
        raise ClickloomError(
            f"{name} in entity row {row} is the float {value}, which has lost its last digits. "
            'Pass ids as text or integers; in pandas, read them with dtype="Int64".'
        )
    return as_text(value)
