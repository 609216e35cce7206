"""Reading the settings: the preset, then clickloom.toml, then the environment."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
from msgspec.inspect import Field, Metadata, StructType, Type, type_info
from msgspec.structs import replace

from clickloom_featurestore.settings.allowed_values import allowed_values
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.click.options import PAPER as PAPER_MODEL
from clickloom_models.embedding.options import PAPER as PAPER_EMBEDDING
from clickloom_models.errors import ClickloomError
from clickloom_models.units import Duration, Size

CONFIG_FILE = "clickloom.toml"
_PREFIX = "CLICKLOOM_"
_PAPER = {
    "counters": {"half_life": "none", "prior_clicks": 0.0},
    "embedding": PAPER_EMBEDDING,
    "model": PAPER_MODEL,
}


def known_settings(section: Type | None = None, prefix: str = "") -> Iterator[tuple[str, Field]]:
    """Every setting, under its dotted key."""
    section = section or type_info(Settings)
    assert isinstance(section, StructType)
    for field in section.fields:
        kind = field.type.type if isinstance(field.type, Metadata) else field.type
        if isinstance(kind, StructType):
            yield from known_settings(kind, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def load_settings(folder: Path, environment: Mapping[str, str] = os.environ) -> Settings:
    path = folder / CONFIG_FILE
    if not path.is_file():
        raise ClickloomError(
            f"{folder} has no {CONFIG_FILE}. Make a project with `clickloom init DIR`, "
            "and work in it or name it with `clickloom -C DIR`."
        )
    try:
        given = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ClickloomError(f"{path} is not valid TOML in UTF-8: {error}.") from error
    settings = make_settings(
        _merged(given, _from_environment(environment)), f"{path} or {_PREFIX}*"
    )
    if vectors := settings.embedding.vectors:
        settings = replace(
            settings, embedding=replace(settings.embedding, vectors=str(folder / vectors))
        )
    return settings


def make_settings(given: dict[str, Any], origin: str = "the settings") -> Settings:
    """Settings from nested tables, as TOML would give them."""
    _refuse_unknown(given, [key for key, _ in known_settings()], "", origin)
    if given.get("preset") == "paper":
        given = _merged(_PAPER, given)
    try:
        return msgspec.convert(given, Settings, strict=False, dec_hook=_with_unit)
    except msgspec.ValidationError as error:
        raise ClickloomError(f"In {origin}: {_explained(error)}.") from error


def _explained(error: msgspec.ValidationError) -> str:
    """msgspec's message, with what the setting allows. Our own checks say that themselves."""
    message = str(error).replace("`$.", "`")
    place = re.search(r"`([\w.]+)[^`]*`$", message)
    if error.__cause__ is None and place and (field := dict(known_settings()).get(place[1])):
        return f"{message}. {place[1]} must be {allowed_values(field.type)}"
    return message


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = (key for key in over if all(isinstance(each.get(key), dict) for each in (under, over)))
    return under | over | {key: _merged(under[key], over[key]) for key in both}


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    """CLICKLOOM_A__B sets a.b. A list or table is written as in TOML."""
    found: dict[str, Any] = {}
    for name, text in environment.items():
        keys = name.removeprefix(_PREFIX).lower().split("__")
        if name.startswith(_PREFIX) and (len(keys) > 1 or keys[0] in Settings.__struct_fields__):
            value: Any = text
            # A password for librdkafka may start with a bracket.
            is_toml = text.startswith(("[", "{")) and keys[:2] != ["kafka", "client"]
            if is_toml or keys[-1] == "client":
                try:
                    value = tomllib.loads(f"value = {text}")["value"]
                except ValueError as error:
                    raise ClickloomError(f"{name} is not a TOML list or table: {error}.") from error
            for key in reversed(keys):
                value = {key: value}
            found = _merged(found, value)
    return found


def _refuse_unknown(given: dict[str, Any], known: list[str], prefix: str, origin: str) -> None:
    for name, value in given.items():
        key = prefix + name
        if key in known:
            continue
        if isinstance(value, dict):
            _refuse_unknown(value, known, f"{key}.", origin)
        elif not any(other.startswith(f"{key}.") for other in known):
            moved = [other for other in known if other.endswith(f".{name}")]
            nearest = get_close_matches(key, moved or known, 1, 0)[0]
            raise ClickloomError(f"In {origin}: {key} is not a setting. Did you mean {nearest}?")


def _with_unit(kind: type, value: object) -> object:
    text = str(value)
    _ = Duration(text).us if kind is Duration else Size(text).bytes  # raises if it has no value
    return kind(text)
