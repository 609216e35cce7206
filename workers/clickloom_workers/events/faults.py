"""Why a record is rejected."""

import json
from typing import NamedTuple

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
NEW_HEADER = Fault(
    "columns change order",
    "the header comes again, with its columns in another order. Ingest each part as its own file.",
)


def quoted(text: str) -> str:
    """A user's value, short enough for a message and safe to print in a terminal."""
    short = text if len(text) <= 60 else text[:60] + "..."
    return json.dumps(short, ensure_ascii=not short.isprintable()).replace("\x7f", "\\u007f")
