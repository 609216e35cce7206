"""A catalogue entry: one field of one ad or user, where the newest timestamp wins."""

import numpy as np

from clickloom_featurestore.storage.hash_table import entry_dtype, toggle_lock
from clickloom_models.hashing import combine_each
from clickloom_models.jit import Array, inline_kernel, kernel

# The slot is the field. The value is known to hold from `since_s` on. That is when it was first
# seen, unless it has varied.
FIELD_ENTRY = entry_dtype(("time_us", "<i8"), ("value", "<u8"), ("since_s", "<u4"))
_VARIED, UNDATED = 1, 2  # in `spare`: another value has been seen; `time_us` is an arrival
AD_SALT, USER_SALT = np.uint64(0xAD), np.uint64(0x05E2)
# What `observe` found. A NEW value may also be OUTDATED (older than the entry) or a REVISION (an
# undated change). A missing one is FILLED, or FILLED_FROM_LATER by an entry newer than the event.
NEW, OUTDATED, REVISION, FILLED, FILLED_FROM_LATER = 1, 2, 4, 8, 16


def owner_keys(salt: np.uint64, owners: Array) -> Array:
    return combine_each(np.full(len(owners), salt), owners)


@inline_kernel
def _whole_seconds(time_us: int) -> int:
    return (time_us + 999_999) // 1_000_000


@inline_kernel
def _is_revised_by(entries: Array, at: int, value: np.uint64) -> bool:
    entry = entries[at]
    if entry.spare & UNDATED:
        return True
    return bool(entry.time_us == 0 and entry.value != 0 and value != entry.value)


@kernel
def observe(
    entries: Array,
    versions: Array,
    rows: Array,
    owners: Array,
    times_us: Array,
    arrivals_us: Array,
    is_outlier: Array,
    values: Array,
) -> tuple[Array, Array]:
    """Store the given `values[field, event]`, fill in the missing ones, and flag each.

    The second result has the entry that an OUTDATED value met. A value with no date is older than
    any with one. Among such values, each but the first holds from its arrival.
    """
    outcomes, standing = np.zeros(values.shape, np.uint8), np.empty(values.shape, entries.dtype)
    for field in range(len(values)):
        for event in range(len(owners)):
            at = rows[owners[event], field]
            if at < 0:
                continue
            entry, value, time_us = entries[at], values[field, event], times_us[event]
            revises = time_us == 0 and _is_revised_by(entries, at, value)
            if revises:
                time_us = arrivals_us[event]
            current = time_us >= min(entry.time_us, entry.since_s * 1_000_000)
            if value == 0:
                if entry.value != 0:
                    values[field, event] = entry.value
                    outcomes[field, event] = FILLED if current else FILLED_FROM_LATER
                continue
            if is_outlier[event]:  # it is logged now, and learned once the stream reaches it
                outcomes[field, event] = NEW
                continue
            if value != entry.value or not current:
                outcomes[field, event] = NEW + REVISION * revises
            if value != entry.value and time_us < entry.time_us:
                outcomes[field, event] += OUTDATED
                standing[field, event] = entry
            toggle_lock(versions, at)
            if entry.value != 0 and value != entry.value:
                entry.spare |= _VARIED
                if current:
                    entry.since_s = _whole_seconds(max(time_us, entry.time_us))
            elif entry.value == 0 or not (current or entry.spare):
                entry.since_s = _whole_seconds(time_us)
            if time_us >= entry.time_us:
                entry.time_us, entry.value = time_us, value
                entry.spare = entry.spare & _VARIED | UNDATED * revises
            toggle_lock(versions, at)
    return outcomes, standing


@kernel
def fill(entries: Array, counts: Array, first: int, values: Array) -> None:
    """Fill the missing `values[field, row]` from a reader's entries, where row 0 is key `first`."""
    width = len(entries) // max(len(counts), 1)
    for row in range(values.shape[1]):
        start = (first + row) * width
        for at in range(start, start + counts[first + row]):
            if values[entries[at].slot, row] == 0:
                values[entries[at].slot, row] = entries[at].value
