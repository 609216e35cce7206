"""What a source hands to the pipeline: decoded events in columns."""

from dataclasses import dataclass, field
from enum import IntEnum

import polars as pl

from clickloom_featurestore.cells.table import CELL
from clickloom_featurestore.families import hashed_fields, text_fields
from clickloom_featurestore.log.tables import REJECT_SCHEMA
from clickloom_featurestore.settings import Settings
from clickloom_models.jit import Array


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
    cells = settings.join.table_bytes // CELL.itemsize
    return min(cells // (2 * len(hashed_fields(settings.attributes))), 1 << 16)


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
    # Ad events that are sent ahead of their turn, and will be counted when that comes.
    previews: int = 0
    # The source has caught up, so these events are awaited. Learning must not hold them back.
    is_live: bool = False

    @property
    def is_empty(self) -> bool:
        return not (len(self.events) or len(self.rejects) or self.ignored)
