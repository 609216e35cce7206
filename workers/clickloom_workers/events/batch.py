"""What a source hands to the pipeline: decoded events in columns."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np
import polars as pl

from clickloom_featurestore.log.tables import REJECT_SCHEMA
from clickloom_featurestore.settings.families import hashed_fields, text_fields
from clickloom_featurestore.settings.settings import Settings
from clickloom_featurestore.storage.hash_table import ENTRY
from clickloom_models.jit import Array

# The size limit of a batch, counting shared text once for each row: later steps copy it.
BATCH_BYTES = 64 << 20
ROW_BYTES = 256  # besides the text


class Kind(IntEnum):
    """Events with one timestamp are applied in this order."""

    AD = 0
    IMPRESSION = 1
    CLICK = 2


def event_schema(attributes: tuple[str, ...]) -> pl.Schema:
    """One row an event. A request is one row for each of its ads. Text is null, never empty.

    `id` is the hash of `impression_id`, and `pair` the hash of `request_id` with `ad_id`. Either is
    0 where the record lacks it, and both are for an ad. An undated ad has `time_us` 0.
    """
    numbers = {
        "kind": pl.UInt8,
        "time_us": pl.Int64,
        "id": pl.UInt64,
        "pair": pl.UInt64,
        "position": pl.Int32,
    }
    return pl.Schema({**numbers, **dict.fromkeys(text_fields(attributes), pl.String)})


def batch_limit(settings: Settings) -> int:
    """The most events that one commit takes: they must all fit in half of a join table."""
    entries = settings.join.table_bytes // ENTRY.itemsize
    return min(entries // (2 * len(hashed_fields(settings.attributes))), 1 << 16)


def text_bytes(frame: pl.DataFrame) -> Array:
    """The bytes of text in each row."""
    sizes = frame.select(
        pl.sum_horizontal(pl.col(pl.String).str.len_bytes(), pl.col(pl.Binary).bin.size())
    )
    return sizes.to_series().to_numpy().astype(np.int64)


def total_bytes(frame: pl.DataFrame) -> int:
    """Text that rows share counts for each of them."""
    return int(frame.estimated_size()) + ROW_BYTES * len(frame)


def fitting(sizes: Array, limit: int) -> int:
    """How many of the first items fit the limit together. The first always does."""
    return max(int(np.searchsorted(sizes.cumsum(), limit, "right")), 1)


def slices(frame: pl.DataFrame, most_bytes: int = BATCH_BYTES) -> Iterator[pl.DataFrame]:
    if total_bytes(frame) <= most_bytes:
        yield frame
        return
    sizes = text_bytes(frame) + ROW_BYTES
    while len(frame):
        rows = fitting(sizes, most_bytes)
        yield frame[:rows]
        frame, sizes = frame[rows:], sizes[rows:]


def rows_of(frame: pl.DataFrame, rows: Array) -> pl.DataFrame:
    """`frame[rows]`, but without waking Polars' threads for none of the rows."""
    return frame[rows] if len(rows) else frame.clear()


@dataclass(frozen=True, slots=True)
class Batch:
    """Records that are committed together, with the position of their source after them.

    Events are applied in the order given.
    """

    events: pl.DataFrame
    rejects: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=REJECT_SCHEMA))
    ignored: int = 0
    # Merged into the manifest's `sources`, from which a restarted source carries on. JSON values.
    progress: dict[str, object] = field(default_factory=dict)
    # The source expects no more events stamped before this.
    watermark_us: int = 0
    # How many `ad` events are early copies. They are sent again in order, and counted then.
    previews: int = 0
    # The source has caught up, so these events must not wait for the embedding to train.
    is_live: bool = False

    @property
    def is_empty(self) -> bool:
        return not (len(self.events) or len(self.rejects) or self.ignored)

    def parts(self) -> Iterator[Batch]:
        """Itself, unless one request alone is over `BATCH_BYTES`.

        The position goes with the last part. After a crash, earlier ones are dropped as duplicates.
        """
        *earlier, last = slices(self.events)
        yield from map(Batch, earlier)
        yield replace(self, events=last)
