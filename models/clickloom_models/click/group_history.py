"""Click history of segments and of UCOEC's groups, in tables that are frozen with the model."""

from dataclasses import dataclass

import numpy as np

from clickloom_models.click.options import MAX_POSITION
from clickloom_models.click.segments import UCOEC
from clickloom_models.click.sources import last_at_most
from clickloom_models.jit import Array, kernel

# The training rows are split into this many periods. A row reads the tables as of its period's
# start, so it sees neither its own label nor a later one, just as when it is served.
_PERIODS = 16


@kernel
def _look_up(starts: Array, known: Array, entries: Array, keys: Array, out: Array) -> None:
    for table in range(len(keys)):
        for row in range(keys.shape[1]):
            size = starts[table + 1] - starts[table]
            at = last_at_most(known, starts[table], size, keys[table, row])
            found = size > 0 and known[at] == keys[table, row]
            out[2 * table, row] = entries[at, 0] if found else np.float32(np.nan)
            out[2 * table + 1, row] = entries[at, 1] if found else np.float32(np.nan)


@dataclass(frozen=True, slots=True)
class GroupHistory:
    """Two columns a table: its COEC and expected clicks. UCOEC's has CTR and impressions."""

    names: tuple[str, ...]
    starts: Array  # int64 [table + 1]
    keys: Array  # uint64 [entry], sorted within each table
    entries: Array  # float32 [entry, 2]

    def look_up(self, keys: Array, out: Array) -> None:
        _look_up(self.starts, self.keys, self.entries, keys, out)


def replay(
    tables: tuple[str, ...],
    keys: Array,
    *,
    times_us: Array,
    positions: Array,
    clicked: Array,
    weights: Array,
    most_entries: int,
) -> tuple[GroupHistory, Array]:
    """The final tables, and float32 [column, row]: what they held before each row's period."""
    cuts = times_us[np.arange(_PERIODS) * len(times_us) // _PERIODS]
    bounds = np.append(np.unique(np.searchsorted(times_us, cuts)), len(times_us))
    periods = [slice(*bounds[at : at + 2]) for at in range(len(bounds) - 1)]
    clicks = clicked * weights
    expected = _expected_clicks(np.clip(positions, 0, MAX_POSITION), clicks, weights, periods)

    past = np.empty((2 * len(tables), len(times_us)), np.float32)
    names: list[str] = []
    kept_keys, kept_entries = [np.empty(0, np.uint64)], [np.empty((0, 2), np.float32)]
    for table, name in enumerate(tables):
        if name == UCOEC:
            names += [UCOEC, "user_peers_impressions"]
        else:
            names += [f"{name}_coec", f"{name}_expected_clicks"]
        exposure = weights if name == UCOEC else expected
        distinct = np.unique(keys[table])
        totals = np.zeros((3, len(distinct)))
        for period in periods:
            slots = np.searchsorted(distinct, keys[table, period])
            past[2 * table : 2 * table + 2, period] = _entries(totals[:, slots])
            present = keys[table, period] != 0
            for total, amounts in zip(totals, (clicks, exposure, weights), strict=True):
                total += np.bincount(slots, amounts[period] * present, len(distinct))
        kept = np.sort(np.argsort(-totals[2], kind="stable")[:most_entries])
        kept_keys.append(distinct[kept])
        kept_entries.append(_entries(totals[:, kept]).T)
    starts = np.cumsum([len(part) for part in kept_keys])
    entries = np.ascontiguousarray(np.concatenate(kept_entries), np.float32)
    return GroupHistory(tuple(names), starts, np.concatenate(kept_keys), entries), past


def _entries(totals: Array) -> Array:
    clicks, exposure, impressions = totals
    return np.where(impressions > 0, [(clicks + 1) / (exposure + 1), exposure], np.nan)


def _expected_clicks(slots: Array, clicks: Array, weights: Array, periods: list[slice]) -> Array:
    """Each row's weight times its position's CTR, as known when its period ended."""
    expected = np.empty(len(slots))
    clicked, shown = np.zeros((2, MAX_POSITION + 1))
    for period in periods:
        clicked += np.bincount(slots[period], clicks[period], len(shown))
        shown += np.bincount(slots[period], weights[period], len(shown))
        expected[period] = weights[period] * clicked[slots[period]] / shown[slots[period]]
    return expected
