"""The values that a setting's type allows, in words."""

import json
from collections.abc import Iterable

from msgspec import inspect as types

_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_LENGTHS = {"min_length": "at least", "max_length": "at most"}


def allowed_values(kind: types.Type) -> str:
    """Such as `a whole number, at least 2 and at most 64`."""
    match kind:
        case types.Metadata():
            return allowed_values(kind.type)
        case types.LiteralType():
            return _one_of(map(json.dumps, kind.values))
        case types.UnionType():
            return _one_of(allowed_values(each) for each in kind.types if each != types.NoneType())
        case types.BoolType():
            return "true or false"
        case types.IntType():
            return "a whole number" + _limits(kind, _BOUNDS, ", ")
        case types.FloatType():
            return "a number" + _limits(kind, _BOUNDS, ", ")
        case types.StrType():
            pattern = f" that matches {kind.pattern}" if kind.pattern else ""
            return "text" + _limits(kind, _LENGTHS, " of length ") + pattern
        case types.VarTupleType():
            length = _limits(kind, _LENGTHS, " of length ")
            return f"a list{length} (each item: {allowed_values(kind.item_type)})"
        case types.TupleType():
            return f"[{', '.join(map(allowed_values, kind.item_types))}]"
        case types.DictType():
            keys, values = map(allowed_values, (kind.key_type, kind.value_type))
            return f"a table (each key: {keys}; each value: {values})"
        case types.StructType():
            fields = (f"{field.name}: {allowed_values(field.type)}" for field in kind.fields)
            return f"a table ({'; '.join(fields)})"
        case types.CustomType():
            return f"a {kind.cls.__name__.lower()}"
    return "anything"


def _one_of(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def _limits(kind: types.Type, words: dict[str, str], lead: str) -> str:
    found = ((word, getattr(kind, name)) for name, word in words.items())
    text = " and ".join(f"{word} {limit:.15g}" for word, limit in found if limit is not None)
    return text and lead + text
