"""Every impression id seen since the log's horizon, and what has become of its clicks.

An impression may go by two names, its own id and its request with its ad. A record that carries
both links them: one keeps the entry, and the other becomes an alias of it.

Of the clicks on one id, one counts: as joined if any is inside the window, else as late, or as an
orphan while the impression is unknown. The others are duplicates. So order changes no count.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from clickloom_featurestore.log.manifest import END_OF_TIME_US, EventCounts
from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.redo import apply_images, images_of
from clickloom_featurestore.log.tables import CLICK_SCHEMA, CLICKS, IMPRESSIONS, UNJOINED
from clickloom_featurestore.storage.hash_table import ENTRY, LOOKAHEAD, entry_dtype, find_head
from clickloom_featurestore.storage.keys import hash_column
from clickloom_featurestore.storage.store import EntryStore
from clickloom_featurestore.storage.sweep import IsDead
from clickloom_models.hashing import combine_each
from clickloom_models.jit import Array, inline_kernel, kernel, prefetch
from clickloom_workers.events.batch import Kind

# `time_us` is the impression's. While WAITING, it is the earliest click's and `other` the latest's.
# For an ALIAS, `time_us` is when it was linked and `other` is the key that keeps the entry.
JOIN_ENTRY = entry_dtype(("time_us", "<i8"), ("other", "<i8"), ("state", "<u4"))
EMPTY, WAITING, ALIAS, SHOWN, LATE, CLICKED = range(6)
_STATE, _LINKED = 7, 8  # the bits of `state`
_IMPRESSIONS, _CLICKS, _DUPLICATES, _ORPHANS, _LATE = range(5)  # Event counts' order
_CLICK = int(Kind.CLICK)


class Window(NamedTuple):
    earliest_us: int  # from the impression
    latest_us: int


@inline_kernel
def _set_state(entries: Array, at: int, state: int) -> None:
    entries[at].state = entries[at].state & _LINKED | state


@inline_kernel
def _expire(entries: Array, at: int, horizon_us: int) -> None:
    """An entry from before the horizon counts as absent, whether it has been swept yet or not."""
    if at >= 0 and entries[at].state & _STATE != EMPTY:
        entry = entries[at]
        if (entry.other if entry.state & _STATE == WAITING else entry.time_us) < horizon_us:
            entry.state = EMPTY


def expired(horizon_us: int) -> IsDead:
    def is_dead(stored: Array, _: Array) -> Array:
        entries = stored.view(JOIN_ENTRY)
        waits = entries["state"] & _STATE == WAITING
        return np.where(waits, entries["other"], entries["time_us"]) < horizon_us

    return is_dead


@inline_kernel
def _home(entries: Array, at: int) -> int:
    is_alias = entries[at].state & _STATE == ALIAS
    return find_head(entries, np.uint64(entries[at].other)) if is_alias else at


@inline_kernel
def _click(
    entries: Array, at: int, click_us: int, window: Window, counts: Array, out: Array
) -> None:
    entry, state = entries[at], entries[at].state & _STATE
    if state == EMPTY:
        entry.time_us = entry.other = click_us
        _set_state(entries, at, WAITING)
        counts[_ORPHANS] += 1
    elif state == WAITING:
        entry.time_us, entry.other = min(entry.time_us, click_us), max(entry.other, click_us)
        counts[_DUPLICATES] += 1
    elif state != CLICKED and window.earliest_us <= click_us - entry.time_us <= window.latest_us:
        _set_state(entries, at, CLICKED)
        row = counts[_CLICKS]
        out[0, row], out[1, row], out[2, row] = entry.time_us, np.int64(entry.key), click_us
        counts[_CLICKS] += 1
        counts[_LATE] -= state == LATE
        counts[_DUPLICATES] += state == LATE
    elif state == SHOWN:
        _set_state(entries, at, LATE)
        counts[_LATE] += 1
    else:
        counts[_DUPLICATES] += 1


@inline_kernel
def _replace(
    entries: Array,
    at: int,
    state: int,
    time_us: int,
    home: int,
    window: Window,
    counts: Array,
    out: Array,
) -> None:
    """Overwrite an entry that has no impression. Clicks that waited there go again, to `home`."""
    waited = entries[at].state & _STATE == WAITING
    earliest_us, latest_us = entries[at].time_us, entries[at].other
    entries[at].time_us, entries[at].other = time_us, np.int64(entries[home].key)
    _set_state(entries, at, state)
    if waited:
        counts[_ORPHANS] -= 1
        _click(entries, home, earliest_us, window, counts, out)
        if latest_us != earliest_us:
            counts[_DUPLICATES] -= 1
            _click(entries, home, latest_us, window, counts, out)


@kernel
def _enter(
    entries: Array,
    rows: Array,
    kinds: Array,
    times_us: Array,
    horizons_us: Array,
    window: Window,
    ids: Array,
    out: Array,
) -> Array:
    """`rows` has two entries an event, for its id and its pair. Sets `ids` of new impressions."""
    counts = np.zeros(5, np.int64)
    for event in range(len(kinds)):
        prefetch(entries, rows[2 * min(event + LOOKAHEAD, len(kinds) - 1)])
        prefetch(entries, rows[2 * min(event + LOOKAHEAD, len(kinds) - 1) + 1])
        named, paired = rows[2 * event], rows[2 * event + 1]
        if named < 0 and paired < 0:
            continue
        _expire(entries, named, horizons_us[event])
        _expire(entries, paired, horizons_us[event])
        if (
            named >= 0
            and paired >= 0
            and not (entries[named].state | entries[paired].state) & _LINKED
        ):
            home, alias = (paired, named) if entries[paired].state >= SHOWN else (named, paired)
            if entries[alias].state < SHOWN:  # else both were counted, and stay two impressions
                entries[home].state |= _LINKED
                entries[alias].state |= _LINKED
                _replace(entries, alias, ALIAS, times_us[event], home, window, counts, out)
        at = _home(entries, named if named >= 0 else paired)
        _expire(entries, at, horizons_us[event])
        if kinds[event] == _CLICK:
            _click(entries, at, times_us[event], window, counts, out)
        elif entries[at].state & _STATE >= SHOWN:
            counts[_DUPLICATES] += 1
        else:
            _replace(entries, at, SHOWN, times_us[event], at, window, counts, out)
            ids[event] = entries[at].key
            counts[_IMPRESSIONS] += 1
    return counts


def unjoined(stored: Array) -> pl.DataFrame:
    """The entries that the log's impressions and clicks cannot restore, as rows for the log."""
    entries = stored.view(JOIN_ENTRY)
    states = entries["state"] & _STATE
    waits, is_late = states == WAITING, states == LATE
    names_waiting = (states == ALIAS) & np.isin(entries["other"], entries["key"][waits].view("i8"))
    entries = entries[waits | is_late | names_waiting]
    states = entries["state"] & _STATE
    entries["state"][states == LATE] = LATE  # its impression links its other name again
    times_us = np.where(states == WAITING, entries["other"], entries["time_us"])
    return pl.DataFrame([pl.Series("time_us", times_us), *images_of(entries.view(ENTRY))])


class Entered(NamedTuple):
    ids: Array  # for each event: the id of a new impression, else 0
    clicks: pl.DataFrame
    event_counts: EventCounts
    redo: pl.DataFrame
    unjoined: pl.DataFrame


class JoinState:
    def __init__(self, store: EntryStore, window: Window) -> None:
        self.store, self._window = store, window
        self._entries = store.table.entries.view(JOIN_ENTRY)

    def enter(self, events: pl.DataFrame, horizons_us: Array) -> Entered:
        keys = np.column_stack((events["id"].to_numpy(), events["pair"].to_numpy())).ravel()
        rows = self._reserve(keys)
        found = self._entries.take(rows[rows >= 0])
        if len(homes := found["other"][found["state"] & _STATE == ALIAS]):
            rows = self._reserve(np.concatenate((keys, homes.view(np.uint64))))
        ids, out = np.zeros(len(events), np.uint64), np.empty((3, 2 * len(events)), np.int64)
        kinds, times_us = (events[name].to_numpy(writable=True) for name in ("kind", "time_us"))
        counts = _enter(self._entries, rows, kinds, times_us, horizons_us, self._window, ids, out)
        time_us, clicked, click_us = out[:, : counts[_CLICKS]].copy()
        clicks = pl.DataFrame(
            [time_us, clicked.view(np.uint64), click_us], CLICK_SCHEMA, orient="col"
        )
        changed = self.store.table.entries.take(rows[rows >= 0])
        return Entered(
            ids, clicks, EventCounts(*counts.tolist()), images_of(changed), unjoined(changed)
        )

    def _reserve(self, keys: Array) -> Array:
        return self.store.reserve(keys, np.zeros(len(keys), np.uint8))


def replay_join_state(store: EntryStore, log: Log) -> None:
    """Fill an empty store from the log. A click that the log has as joined is inside any window."""
    join_state = JoinState(store, Window(-END_OF_TIME_US, END_OF_TIME_US))
    size = len(store.table.entries) // 32
    for images in log.batches(UNJOINED, 0, size):
        apply_images(store, images)
    for table, kind in ((IMPRESSIONS, Kind.IMPRESSION), (CLICKS, Kind.CLICK)):
        for rows in log.batches(table, 0, size):
            pairs = _other_names(rows) if table == IMPRESSIONS else np.zeros(len(rows), np.uint64)
            events = rows.select("id", "time_us", pair=pairs, kind=pl.lit(kind, pl.UInt8))
            join_state.enter(events, np.full(len(rows), -END_OF_TIME_US))


def _other_names(impressions: pl.DataFrame) -> Array:
    """The log's `id` is the name that keeps the entry."""
    named, requests, ads = map(hash_column, impressions["impression_id", "request_id", "ad_id"])
    ids, paired = impressions["id"].to_numpy(), combine_each(requests, ads)
    return np.where(ids == paired, named, paired)
