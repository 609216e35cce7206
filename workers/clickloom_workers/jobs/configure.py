"""Changing settings in the text of a clickloom.toml, and keeping its comments."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from clickloom_featurestore.settings.loading import CONFIG_FILE, make_settings
from clickloom_models.errors import ClickloomError

Key = tuple[str, ...]


def as_toml(value: object) -> str:
    """TOML writes values as JSON does, except for tables."""
    if isinstance(value, Mapping):
        pairs = (f"{_dotted((key,))} = {as_toml(each)}" for key, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=0).decode()


def with_settings(text: str, settings: Mapping[str, Any]) -> str:
    """Each setting replaces its own line, even a commented one, or else gets a new one."""
    for key, value in _parse(settings):
        present = dict(_leaves(tomllib.loads(text)))
        if present.get(key) == value:
            continue
        for edited in _edits(text, key, value):
            with suppress(tomllib.TOMLDecodeError):
                if dict(_leaves(tomllib.loads(edited))) == present | {key: value}:
                    text = edited
                    break
        else:
            raise ClickloomError(
                f"Cannot set {_dotted(key)}: {CONFIG_FILE} has it or its table in a form that "
                "cannot be rewritten, such as on several lines. Change it in that file."
            )
    make_settings(tomllib.loads(text))
    return text


def _parse(settings: Mapping[str, Any]) -> Iterator[tuple[Key, Any]]:
    for key, value in settings.items():
        try:
            yield from _leaves(tomllib.loads(f"{key} = {as_toml(value)}"))
        except tomllib.TOMLDecodeError:
            raise ClickloomError(
                f"Cannot set {key} to {value!r}. Give a dotted key with a text, number, boolean, "
                'list or table, as in {"counters.half_life": "none"}.'
            ) from None


def _edits(text: str, key: Key, value: Any) -> Iterator[str]:
    """Places where the setting might go. The caller parses each, to find one that is right."""
    for depth in range(len(key)):
        table, name = _dotted(key[:depth]), _dotted(key[depth:])
        line = f"{name} = {as_toml(value)}"
        for old in re.finditer(rf"(?m)^[ \t]*(# )?{re.escape(name)} *=.*", text):
            yield text[: old.start()] + line + text[old.end() :]
        if header := re.search(rf"(?m)^\[{re.escape(table)}\].*", text):
            yield f"{text[: header.end()]}\n{line}{text[header.end() :]}"
    line = f"{_dotted(key)} = {as_toml(value)}"
    if comment := re.search(rf"(?m)^# {re.escape(_dotted(key[:2]))} =.*", text):
        yield f"{text[: comment.end()]}\n{line}{text[comment.end() :]}"
    yield f"{line}\n{text}"


def _leaves(table: dict[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def _dotted(key: Key) -> str:
    return ".".join(
        part if re.fullmatch(r"[\w-]+", part, re.ASCII) else as_toml(part) for part in key
    )
