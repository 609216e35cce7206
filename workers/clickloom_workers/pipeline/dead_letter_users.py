"""Whose each dead letter is, so that `forget` removes a person's and no one else's."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import polars as pl

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.hashing import combine, combine_each, hash_bytes, hash_strings
from clickloom_models.jit import Array, kernel
from clickloom_models.strings import Strings
from clickloom_workers.events.json_records import JsonRecords
from clickloom_workers.events.layouts import layout_of, normalize_name
from clickloom_workers.events.mapping import Mapper
from clickloom_workers.events.texts import NESTED

_SALT = np.uint64(0xF0590)
_BINARY = re.compile(rb"[\x00-\x08]")
_STRING = r'"(?:[^"\\]|\\.)*"?'
_PAIR = re.compile(rf"({_STRING})\s*(?::\s*({_STRING}|[\w.-]+))?")
_WORDS = [re.compile(each) for each in (_STRING, r"[^,;|\t\n]+", r"[\w@.+-]+", r"\w+")]
_SMALL_NUMBER = re.compile(r"\d{1,6}")  # with no field's name, more likely a position or a price
_USUAL_NAMES = ("user_id", "user", "client_id")  # in the formats that `--format` can choose


def fingerprints(user_ids: Iterable[str]) -> Array:
    """What is kept of a forgotten id. It is not the hash that counters and models go by."""
    hashes = hash_strings(Strings.of(user_ids))
    return combine_each(np.full(len(hashes), _SALT), hashes)


@kernel
def _has_prefixed_id(data: Array, users: Array) -> bool:
    """Protobuf puts a string's length before it, and Avro twice its length. `users` is sorted."""
    for at in range(len(data)):
        for size in (int(np.int64(data[at])), int(np.int64(data[at])) // 2):
            if 0 < size < len(data) - at:
                found = combine(_SALT, hash_bytes(data, at + 1, at + 1 + size))
                if users[np.searchsorted(users[:-1], found)] == found:
                    return True
    return False


def are_theirs(letters: pl.DataFrame, users: Array, settings: Settings) -> Array:
    """Whether each letter's user is among these `fingerprints`.

    The user's field decides. In a record where that cannot be found, any value may be the user.
    """
    layout = layout_of(settings)
    paths = layout.paths["user_id"]
    names = {normalize_name(path.rpartition(".")[2]) for path in (*paths, *_USUAL_NAMES)}
    records = [record or b"" for record in letters["record"]]
    parsed = JsonRecords(layout.reads).parse(range(len(records)), records)
    rows = Mapper(replace(layout, paths={"user_id": paths, "ads": ()})).map(parsed).rows
    read = dict(zip(rows["record"], rows.get_column("user_id", default=()), strict=False))
    users, theirs = np.sort(users), np.zeros(len(records), bool)
    for at, (record, key) in enumerate(zip(records, letters["key"], strict=True)):
        if _BINARY.search(record):
            theirs[at] = _has_prefixed_id(np.frombuffer(record, np.uint8), users)
        else:
            ids = (
                {read[at].strip()}
                if (read.get(at) or NESTED).strip()[:2] != NESTED
                else _possible_users(record, key or b"", names)
            )
            theirs[at] = np.isin(fingerprints(ids), users).any()
    return theirs


def _possible_users(record: bytes, key: bytes, names: set[str]) -> set[str]:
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
