"""Records in columns of text under our field names: what every reader gives the decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field

import polars as pl

from clickloom_models.jit import Array
from clickloom_workers.reading.faults import Faults

Columns = dict[str, pl.Series]


@dataclass(frozen=True, slots=True)
class Records:
    """A chunk of records. Those that could be parsed are rows, and `numbers` says which they are.

    A field that no row has may be missing from `columns`.
    """

    # How many numbers the chunk takes up, with those of blank lines.
    span: int
    numbers: Array
    columns: Columns
    faults: Faults
    # A record's bytes, by its number, in a form that can be read again.
    raw: Callable[[int], bytes]
    # Each row's number of ads, -1 where it has no list, and the columns of all those ads in turn.
    ad_counts: Array | None = None
    ads: Columns = field(default_factory=dict)
