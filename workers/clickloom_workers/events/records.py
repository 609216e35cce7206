"""Records in columns of text under our field names: what every reader gives the decoder."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from clickloom_models.jit import Array
from clickloom_workers.events.batch import BATCH_BYTES, ROW_BYTES, fitting, text_bytes
from clickloom_workers.events.faults import Faults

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

    def parts(self) -> Iterator[Records]:
        """In runs that expand to about `BATCH_BYTES` at most: each ad inherits its request's text.

        Records keep their numbers, and a part's `span` is where its numbers end.
        """
        if self.ad_counts is None:
            yield self
            return
        ads = np.maximum(self.ad_counts, 0)
        sizes = np.maximum(ads, 1) * ROW_BYTES
        if self.columns:
            sizes += np.maximum(ads, 1) * text_bytes(pl.DataFrame(self.columns))
        ad_starts, first, start = np.append(0, ads.cumsum()), 0, 0
        while first < len(sizes):
            last = first + fitting(sizes[first:], BATCH_BYTES)
            stop = int(self.numbers[last]) if last < len(sizes) else self.span
            own_ads = slice(int(ad_starts[first]), int(ad_starts[last]))
            yield replace(
                self,
                span=stop,
                numbers=self.numbers[first:last],
                columns={name: column[first:last] for name, column in self.columns.items()},
                faults={at: fault for at, fault in self.faults.items() if start <= at < stop},
                ad_counts=self.ad_counts[first:last],
                ads={name: column[own_ads] for name, column in self.ads.items()},
            )
            first, start = last, stop
