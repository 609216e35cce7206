"""From an impression's text to the hashes that counters and the catalogue are keyed by."""

import numpy as np
import polars as pl

from clickloom_models.hashing import hash_strings
from clickloom_models.jit import Array
from clickloom_models.strings import Strings
from clickloom_models.text.normalize import normalize_column

_AGE_BANDS = {18: "0-17", 25: "18-24", 35: "25-34", 45: "35-44", 55: "45-54", 65: "55-64"}
_OLDEST_BAND = "65+"
_COPIED_BYTES = 64 << 20  # rows may share one text, yet hashing copies it for each


def as_text(value: object) -> str:
    """A field as events have it. Ids are text, so 7, 7.0 and "7" are one id."""
    if isinstance(value, list):
        return ",".join(sorted(str(item).strip() for item in value))
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def hash_text(text: str) -> np.uint64:
    return hash_strings(Strings.of([text]))[0]


def hash_column(column: pl.Series) -> Array:
    if len(column) > 1 and column.estimated_size() > _COPIED_BYTES:
        halves = column[: len(column) // 2], column[len(column) // 2 :]
        return np.concatenate([hash_column(half) for half in halves])
    return hash_strings(Strings.of_column(column))


def _age_band_hashes(ages: pl.Series) -> Array:
    """An age that is not a number is taken to be a band already."""
    years = ages.cast(pl.Float64, strict=False).to_numpy()
    bands = hash_strings(Strings.of([*_AGE_BANDS.values(), _OLDEST_BAND]))
    banded = bands[np.searchsorted(list(_AGE_BANDS), years, side="right")]
    return np.where(np.isnan(years), hash_column(ages), banded)


def hash_fields(rows: pl.DataFrame, fields: tuple[str, ...]) -> Array:
    """uint64 [field, row]. A column that `rows` lacks is missing throughout."""
    hashes = np.zeros((len(fields), len(rows)), np.uint64)
    for index, name in enumerate(fields):
        if name == "age_band" and "age" in rows:
            hashes[index] = _age_band_hashes(rows["age"])
        elif name in rows:
            column = rows[name]
            hashes[index] = hash_column(normalize_column(column) if name == "query" else column)
    return hashes
