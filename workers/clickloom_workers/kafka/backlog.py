"""A buffer of decoded messages, which merges the partitions in event time.

A consumer that is catching up gets a long run of one partition, then of another. Passed on as they
come, impressions would overtake the catalogue entries that complete them.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from clickloom_featurestore.log.tables import REJECT_SCHEMA
from clickloom_models.jit import Array
from clickloom_workers.events.batch import (
    BATCH_BYTES,
    ROW_BYTES,
    Batch,
    fitting,
    rows_of,
    text_bytes,
)
from clickloom_workers.events.messages import DecodedMessages

# A message is due when the merge reaches its `turn_us`. That never decreases within a partition,
# so each is released in order. `size` is its number of events, or 1; `bytes` is their decoded size.
_FIELDS = ("partition", "offset", "size", "bytes", "turn_us", "progress_us")
MESSAGE = np.dtype([(name, "i8") for name in _FIELDS])


class Released(NamedTuple):
    batch: Batch
    messages: Array


class Backlog:
    def __init__(self, schema: pl.Schema) -> None:
        self.messages = np.zeros(0, MESSAGE)
        self._schema = schema
        self._events = pl.DataFrame(schema=schema)
        self._rejects = pl.DataFrame(schema=REJECT_SCHEMA)
        # Which message each event, reject and ignored record came from.
        self._owners = [np.zeros(0, np.int64)] * 3

    def hold(self, messages: Array, decoded: DecodedMessages) -> None:
        owners = decoded.events["record"].to_numpy(), decoded.rejected_at, decoded.ignored_at
        messages["size"] = np.bincount(owners[0], minlength=len(messages)).clip(1)
        texts = np.bincount(owners[0], text_bytes(decoded.events), len(messages))
        messages["bytes"] = texts + ROW_BYTES * messages["size"]
        if len(decoded.rejects):
            messages["bytes"][owners[1]] += text_bytes(decoded.rejects)
        self._owners = [
            np.concatenate((held, len(self.messages) + new))
            for held, new in zip(self._owners, owners, strict=True)
        ]
        self.messages = np.concatenate((self.messages, messages))
        self._events = self._events.vstack(decoded.events[self._schema.names()])
        self._rejects = self._rejects.vstack(decoded.rejects)

    def set_progress(self, index: int, offsets: Array, times_us: Array, *, is_merged: bool) -> None:
        """A partition's progress from each offset on. Unless `is_merged`, all are due at once."""
        own = np.flatnonzero(self.messages["partition"] == index)
        steps = np.searchsorted(offsets, self.messages["offset"][own], "right") - 1
        self.messages["progress_us"][own[steps >= 0]] = times_us[steps[steps >= 0]]
        if is_merged:
            self.messages["turn_us"][own] = np.maximum.accumulate(self.messages["progress_us"][own])

    def release(self, bound_us: int, most_events: int) -> Released:
        """Whole messages that are due by `bound_us`, their events in order of time and kind."""
        due = np.flatnonzero(self.messages["turn_us"] <= bound_us)
        if len(self._events) > most_events or self.messages["bytes"].sum() > BATCH_BYTES:
            due = due[np.argsort(self.messages["turn_us"][due], kind="stable")]
            limits = {"size": most_events, "bytes": BATCH_BYTES}
            count = min(fitting(self.messages[name][due], most) for name, most in limits.items())
            if count < len(due):  # keep messages of one time together, if possible
                turns_us = self.messages["turn_us"][due]
                due = due[: np.searchsorted(turns_us, turns_us[count]) or count]
        chosen = np.zeros(len(self.messages), bool)
        chosen[due] = True
        events, rejects, ignored = (np.flatnonzero(chosen[owners]) for owners in self._owners)
        rank = self._events["time_us"].to_numpy() * 4 + self._events["kind"].to_numpy()
        events = events[np.argsort(rank[events], kind="stable")]
        batch = Batch(rows_of(self._events, events), rows_of(self._rejects, rejects), len(ignored))
        released = Released(batch, self.messages[chosen])
        self.keep(~chosen)
        return released

    def keep(self, kept: Array) -> None:
        events, rejects, _ = (np.flatnonzero(kept[owners]) for owners in self._owners)
        self._events, self._rejects = rows_of(self._events, events), rows_of(self._rejects, rejects)
        renumbered = kept.cumsum() - 1
        self._owners = [renumbered[owners[kept[owners]]] for owners in self._owners]
        self.messages = self.messages[kept]
