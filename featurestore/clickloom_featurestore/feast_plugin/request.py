"""The entity rows of an online request, as columns."""

from collections.abc import Mapping, Sequence
from typing import Any

from feast.protos.feast.types.Value_pb2 import Value
from feast.type_map import feast_value_type_to_python_type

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
    """Ids are text, so 7 and "7" are one id."""
    if is_text(values):
        return values
    plain = [feast_value_type_to_python_type(v) if isinstance(v, Value) else v for v in values]
    missing = [value is None or value != value for value in plain]
    if any(missing) and not optional:
        raise NullKeyError(
            f'{name} is null in entity row {missing.index(True)}. Pass "" for one that is unknown.'
        )
    return ["" if absent else _text(value) for value, absent in zip(plain, missing, strict=True)]


def _text(value: object) -> str:
    """A column of ids that has been through pandas may hold 7.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
