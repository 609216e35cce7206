"""Why a record is rejected."""

import json
from collections.abc import Callable
from typing import NamedTuple

import polars as pl

from clickloom_featurestore.log.tables import REJECT_SCHEMA
from clickloom_workers.events.limits import MAX_RECORD_BYTES


class Fault(NamedTuple):
    """`cause` is a fixed phrase to group by. `detail` says what was found and what to do."""

    cause: str
    detail: str


# By the record's number in its chunk.
Faults = dict[int, Fault]

TOO_LARGE = Fault(
    "record too large",
    f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB. "
    "Split it, or drop the fields that are not needed.",
)
NOT_UTF8 = Fault(
    "invalid UTF-8",
    "the record is not valid UTF-8. "
    'For a file in another encoding, set input.encoding, as in "cp1252".',
)
_NO_REJECTS = pl.DataFrame(schema=REJECT_SCHEMA)


def undecodable(error: Exception) -> Fault:
    detail = f"the message does not fit its schema: {error!r:.200}. Check its writer."
    return Fault("undecodable message", detail)


def rejects_of(
    faults: Faults, place: Callable[[int], str], raw: Callable[[int], bytes]
) -> pl.DataFrame:
    """Their `key` is null, for a Kafka source to fill in."""
    rows = [
        (where, fault.cause, f"{where}: {fault.detail}", raw(number)[:MAX_RECORD_BYTES], None)
        for number, fault in sorted(faults.items())
        for where in [place(number)]
    ]
    return pl.DataFrame(rows, schema=REJECT_SCHEMA, orient="row") if rows else _NO_REJECTS


def quoted(text: str) -> str:
    """A user's value, short enough for a message and safe to print in a terminal."""
    short = text if len(text) <= 60 else text[:60] + "..."
    return json.dumps(short, ensure_ascii=not short.isprintable()).replace("\x7f", "\\u007f")
