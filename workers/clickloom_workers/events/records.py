"""Records in columns: first under the user's names, as a library parses them, then under ours."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from clickloom_workers.events.batch import BATCH_BYTES, ROW_BYTES, fitting, text_bytes
from clickloom_workers.events.faults import Fault, Faults

type Column = pl.Series | Sequence[Any]
type Columns = Mapping[str, Column]

# Records become Python objects this many at a time. They then stay in the processor's cache, and
# decode 1.7x as fast as 16,000 at a time.
SLICE_RECORDS = 1024
# The column in which Avro and Protobuf give what a record's name says of its kind.
RECORD_TYPE = "$record"
# A proto3 position or flag that was not sent. It reads as 0, and says nothing of the record's kind.
UNSET = "-0"


class Parsed(NamedTuple):
    """Some of a chunk's records. `numbers` says which of them the rows are."""

    numbers: Sequence[int]
    columns: Columns
    faults: Faults


def parse_each[Row](
    parse: Callable[[bytes], Row],
    fault_of: Callable[[Exception], Fault],
    numbers: Sequence[int],
    payloads: Sequence[bytes],
) -> tuple[list[int], list[Row], Faults]:
    """The numbers and rows of the payloads that parse, and the faults of the others."""
    rows, faults = [], {}
    for number, payload in zip(numbers, payloads, strict=True):
        try:
            rows.append(parse(payload))
        except Exception as error:  # the libraries raise many kinds on bad bytes
            faults[number] = fault_of(error)
    return [number for number in numbers if number not in faults], rows, faults


def columns_of(rows: Sequence[dict[Any, Any]], wanted: Callable[[str], bool]) -> dict[str, Column]:
    keys = dict.fromkeys(chain.from_iterable(rows))
    return {str(key): [row.get(key) for row in rows] for key in keys if wanted(str(key))}


class Records(NamedTuple):
    """Text under our field names. A field that no row has may have no column.

    Both frames are in the order of their column `record`, the record's number. In `rows`, `ads` is
    the length of the record's list of ads, or -1.
    """

    rows: pl.DataFrame
    ads: pl.DataFrame
    faults: Faults

    def parts(self, count: int) -> Iterator[tuple[Records, int]]:
        """Runs that expand to about `BATCH_BYTES` at most, each with the number at which it stops.

        Each ad of a request inherits its text. `count` is where the last run stops.
        """
        if self.ads.is_empty() or pl.String not in self.rows.dtypes:
            yield self, count
            return
        sizes = np.maximum(self.rows["ads"].to_numpy(), 1) * (text_bytes(self.rows) + ROW_BYTES)
        first = start = 0
        while first < len(sizes):
            first += fitting(sizes[first:], BATCH_BYTES)
            stop = self.rows["record"][first] if first < len(sizes) else count
            rows, ads = (
                frame[slice(*np.searchsorted(frame["record"].to_numpy(), [start, stop]).tolist())]
                for frame in (self.rows, self.ads)
            )
            faults = {at: fault for at, fault in self.faults.items() if start <= at < stop}
            yield Records(rows, ads, faults), (start := stop)
