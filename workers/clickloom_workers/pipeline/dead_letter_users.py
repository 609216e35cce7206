"""Whose each dead letter is, so that `forget` removes a person's and no one else's."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import polars as pl

from clickloom_featurestore.settings.settings import Settings
from clickloom_featurestore.storage.keys import hash_column
from clickloom_models.jit import Array
from clickloom_workers.events.json_lines import JsonLines
from clickloom_workers.events.layouts import layout_of, normalize_name

_BINARY = re.compile(rb"[\x00-\x08]")
_STRING = r'"(?:[^"\\]|\\.)*"?'
_PAIR = re.compile(rf"({_STRING})\s*(?::\s*({_STRING}|[\w.-]+))?")
_WORDS = [re.compile(each) for each in (_STRING, r"[^,;|\t\n]+", r"[\w@.+-]+", r"\w+")]
_SMALL_NUMBER = re.compile(r"\d{1,6}")  # with no field's name, more likely a position or a price
_USUAL_NAMES = ("user_id", "user", "client_id")  # in the formats that `--format` can choose


def fingerprints(user_ids: pl.Series) -> Array:
    """What is kept of a forgotten id. It is not the hash that counters and models go by."""
    return hash_column("forgotten " + user_ids)


def are_theirs(letters: pl.DataFrame, users: Array, settings: Settings) -> Array:
    """Whether each letter's user is among these `fingerprints`.

    The user's field decides. In a record where that cannot be found, any value may be the user.
    """
    layout = layout_of(settings)
    paths = layout.paths["user_id"]
    names = {normalize_name(path.rpartition(".")[2]) for path in (*paths, *_USUAL_NAMES)}
    records = [record or b"" for record in letters["record"]]
    lines = b"".join(record.replace(b"\n", b" ") + b"\n" for record in records)
    parsed = JsonLines(replace(layout, paths=layout.paths | {"ads": ()})).read(lines)
    read = dict(zip(parsed.numbers.tolist(), parsed.columns.get("user_id", ()), strict=False))
    ids = [
        {read[at].strip()} if read.get(at) else _possible_users(record, key or b"", names)
        for at, (record, key) in enumerate(zip(records, letters["key"], strict=True))
    ]
    found = np.isin(fingerprints(pl.Series([*chain(*ids)], dtype=pl.String)), users)
    owners = np.repeat(np.arange(len(ids)), [len(each) for each in ids])
    return np.bincount(owners[found], minlength=len(ids)) > 0


def _possible_users(record: bytes, key: bytes, names: set[str]) -> set[str]:
    if _BINARY.search(record):
        return _prefixed_strings(record) - {""}
    text = record.decode(errors="replace")
    named = {
        _unquoted(value)
        for name, value in _PAIR.findall(text)
        if normalize_name(name.strip('"')) in names
    }
    if named := named - {"", "null"}:
        return named
    words = {_unquoted(word) for pattern in _WORDS for word in pattern.findall(text)}
    words.add(key.decode(errors="replace"))
    return {word for word in words if word and not _SMALL_NUMBER.fullmatch(word)}


def _unquoted(word: str) -> str:
    with suppress(ValueError):
        word = json.loads(word) if word.startswith('"') else word
    return word.strip('" \r').encode(errors="replace").decode()


def _prefixed_strings(record: bytes) -> set[str]:
    """Protobuf puts a string's length before it, and Avro twice its length."""
    return {
        record[at + 1 : at + 1 + size].decode(errors="replace")
        for at, prefix in enumerate(record)
        for size in (prefix, prefix // 2)
    }
