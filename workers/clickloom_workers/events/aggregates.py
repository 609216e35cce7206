"""Rows that stand for many impressions, as the events that they stand for.

Such a row is decoded as one impression and at most one click, both with its two counts. It is
expanded after sorting, a batch at a time.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from clickloom_models.jit import Array
from clickloom_workers.events.batch import Kind
from clickloom_workers.events.texts import hashes

COUNTS = ("impressions", "clicks")


def copies_of(events: pl.DataFrame) -> Array:
    if "impressions" not in events:
        return np.ones(len(events), np.int64)
    shown, clicked = (events[name].fill_null(1).to_numpy() for name in COUNTS)
    return np.where(events["kind"].to_numpy() == Kind.CLICK, clicked, shown)


def expanded(events: pl.DataFrame, most: int) -> Iterator[pl.DataFrame]:
    """Copies after the first get ids of their own. The clicks are spread evenly over them.

    Only a row's last copy has the row's sort key, so that a row is committed when all of it is.
    """
    if "impressions" not in events:
        yield events
        return
    copies, shown = copies_of(events), events["impressions"].fill_null(1).to_numpy()
    ends = copies.cumsum()
    for start in range(0, int(copies.sum()), most):
        places = np.arange(start, min(start + most, ends[-1]))
        rows = np.searchsorted(ends, places, "right")
        copy = pl.Series((places - (ends - copies)[rows]) * shown[rows] // copies[rows])
        part, names = events[rows], pl.col("impression_id")
        part = part.with_columns(
            pl.when(copy == 0).then(names).otherwise(names + "/" + copy.cast(pl.String))
        )
        ids = np.where(
            copy.to_numpy() == 0, part["id"].to_numpy(), hashes(part["impression_id"], 0)
        )
        yield part.with_columns(id=ids, minor=part["minor"].to_numpy() - (places + 1 < ends[rows]))
