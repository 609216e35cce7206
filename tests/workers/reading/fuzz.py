"""Fuzz targets for the decoders and the tokenizer. With the `fuzz` extra installed:

    NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=/tmp/fuzz-cache \\
        python -m tests.workers.reading.fuzz messages -max_total_time=600
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from unittest.mock import patch

import polars as pl

from clickloom_models.errors import ClickloomError
from clickloom_models.strings import Strings
from clickloom_models.text.normalize import normalize
from clickloom_models.text.tokens import MAX_WORD_BYTES, MAX_WORDS, TextColumn
from clickloom_workers.events.messages import MessageDecoder
from clickloom_workers.events.times import UNREADABLE, TimeReader
from clickloom_workers.reading import tables
from clickloom_workers.reading.check import check
from tests.models.text.words import words_of
from tests.workers.reading.samples import (
    Outcome,
    impression,
    lines,
    mixed_records,
    read_bytes,
    settings_with,
)

_SETTINGS = settings_with(fields={"user_id": "user.id"})
_YEARS_US = range(32 * 10**12, 4 * 10**15)


def messages(data):
    """Each message is accounted for once, and reads the same alone as among the others."""
    values = data.split(b"\n")[:4]
    format = ("clickloom", "clickloom", "metarank", "ubi")[len(data) % 4]
    batch = MessageDecoder(_SETTINGS, format).decode(values, lambda _: "here", None)
    assert batch.events["record"].n_unique() + len(batch.rejects) + batch.ignored == len(values)
    alone = Outcome()
    for value in values:
        alone.commit(MessageDecoder(_SETTINGS, format).decode([value], lambda _: "here", None))
    assert alone.unordered() == Outcome().commit(batch).unordered()


def files(data):
    """Any bytes are read or refused with a message, and a table reads alike both ways."""

    def outcome():
        with suppress(ClickloomError):
            return read_bytes(Path(folder), data).unordered()

    with tempfile.TemporaryDirectory() as folder:
        quick = outcome()
        with patch.object(tables.Table, "_read_sound", return_value=None):
            assert outcome() == quick
        with suppress(ClickloomError):
            check([Path(folder, "events")])


def times(data):
    """Polars and Python agree on the moment wherever both can read it."""
    text, reader = (
        data.decode(errors="replace"),
        TimeReader(settings_with(time_zone="Europe/Paris").input),
    )
    by_column, by_value = int(reader.read(pl.Series([text]))[0]), reader._one(text)
    if by_column in _YEARS_US and by_value != UNREADABLE:
        assert abs(by_column - by_value) <= 1


def tokens(data):
    """Words are pieces of the normalized text, whether or not a neighbour leaves ASCII."""
    text = data.decode(errors="ignore")
    words = words_of(TextColumn.of(Strings.of([text])), 0)
    assert words_of(TextColumn.of(Strings.of(["é", text, "x"])), 1) == words
    assert len(words) <= MAX_WORDS
    for word in words:
        assert 0 < len(word.encode()) <= MAX_WORD_BYTES
        assert word in normalize(text).replace("\u2019", "'")


_RECORDS = mixed_records(0, 60)
_NAMED = [{"name": "title", "value": "t"}, {"name": "age", "value": [1]}]
_RANKING = {"event": "ranking", "id": "r", "fields": _NAMED, "items": [{"id": 1, "fields": _NAMED}]}
_TABLE = "timestamp,position,ad_id,query,clicked\n" + "1772359200,1,a,q,1\n" * 5
SEEDS = {
    messages: [lines(_RECORDS[at : at + 3]) for at in range(0, 60, 3)]
    + [lines([_RANKING | {"timestamp": 1772359200}]) + b" " * pad for pad in range(4)]
    + [lines([impression(user={"id": "u"}, clicked=True, impression_id=None)])],
    files: [
        (_TABLE + '13/03/2026 10:00,2,b,"c, ""d""",0\n').encode(),
        (_TABLE + '1772359200,2,b,"two\r\nlines é",yes').replace(",", "\t").encode(),
        lines(_RECORDS[:6]),
        json.dumps([impression(1), impression(2)], indent=1).encode(),
    ],
    times: [
        b"2026-03-14T15:04:05.123+05:30",
        b"2026-10-25 02:04:05.5",
        b"1773500645.25",
        b"1773500645000",
        b"1.773500645E+12",
        b"Sat, 14 Mar 2026 3:04 pm GMT",
    ],
    tokens: [text.encode() for text in ("Men's $35.90 20% a.com 1,000", "東京タワー กาแฟ é ﬁ 😀")],
}


def main():
    import atheris

    target = next(target for target in SEEDS if target.__name__ == sys.argv[1])
    for name, module in list(sys.modules.items()):
        if name.startswith(("clickloom_workers.reading.", "clickloom_models.text.")):
            for function in _functions(module, name):
                atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], target)
        atheris.Fuzz()


def _functions(owner, module_name):
    """The plain Python ones: numba could not compile an instrumented kernel."""
    for value in vars(owner).values():
        if isinstance(value, type | FunctionType) and value.__module__ == module_name:
            yield from _functions(value, module_name) if isinstance(value, type) else [value]


if __name__ == "__main__":
    main()
