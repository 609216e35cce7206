"""The times of entity rows, read as `ingest` reads those of events."""

from functools import wraps
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from feast import utils

from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array

_ORIGINAL = "_clickloom_original"
_make_df_tzaware = utils.make_df_tzaware


@wraps(_make_df_tzaware)
def _make_tzaware_and_keep_original(frame: pd.DataFrame) -> pd.DataFrame:
    aware = _make_df_tzaware(frame)
    vars(aware)[_ORIGINAL] = frame
    return aware


# Feast labels naive times as UTC before any store sees them, and has no hook ahead of that.
# Other stores get the same frame as before.
utils.make_df_tzaware = _make_tzaware_and_keep_original


def as_given(entity_df: pd.DataFrame, name: str) -> pd.Series:
    """The column as the caller passed it to Feast, numbered from 0."""
    return vars(entity_df).get(_ORIGINAL, entity_df)[name].reset_index(drop=True)


def is_naive(moments: pd.Series) -> Array:
    if pd.api.types.is_datetime64_any_dtype(moments):
        return np.full(len(moments), moments.dt.tz is None)
    return np.array([pd.Timestamp(moment).tzinfo is None for moment in moments], bool)


def to_utc(moments: pd.Series, time_zone: str) -> pd.Series:
    """Naive times are in `time_zone`. One that a change of the clocks repeats is the earlier."""
    if len(moments) and pd.api.types.is_numeric_dtype(moments):
        raise ClickloomError(
            f"{moments.name} holds numbers, which have no unit. Convert it with pandas.to_datetime."
        )
    naive = is_naive(moments)
    # Parsed apart, because pandas gives a naive text the offset of the one before it.
    local, zoned = (
        pd.to_datetime(moments[rows], utc=True, format="ISO8601", cache=False)
        for rows in (naive, ~naive)
    )
    if (nulls := local.isna()).any() or (nulls := zoned.isna()).any():
        raise ClickloomError(
            f"{moments.name} is null in entity row {nulls.idxmax()}. Give every row a time."
        )
    if local.empty:
        return zoned
    places, minutes = pd.factorize(local.dt.floor("min"))
    offsets = list(map(ZoneInfo(time_zone).utcoffset, minutes.to_pydatetime()))
    local -= pd.to_timedelta(offsets).as_unit("s").to_numpy()[places]
    return local if zoned.empty else pd.concat([local, zoned]).sort_index()


def to_microseconds(moments: pd.Series) -> Array:
    """Rounded down, as the times of events are, so that no row is later than its own event."""
    return moments.dt.floor("us").dt.as_unit("us").astype(np.int64).to_numpy()
