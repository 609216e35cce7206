"""From an impression's text to the hashes that counters and the catalogue are keyed by."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from uuid import UUID

import numpy as np
import polars as pl

from clickloom_models.hashing import hash_strings
from clickloom_models.jit import Array
from clickloom_models.strings import Strings
from clickloom_models.text.normalize import normalize, normalize_column

_AGE_BANDS = {18: "0-17", 25: "18-24", 35: "25-34", 45: "35-44", 55: "45-54", 65: "55-64"}
_OLDEST_BAND = "65+"
_COPIED_BYTES = 64 << 20  # the most that is hashed without looking for repeated texts
_CACHED_CHARACTERS = 256
_DECIMAL_DIGITS = 100
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def as_text(value: object) -> str:
    """A value's one spelling, in events and lookups. 7, 7.0, Decimal("7.00") and b"7" are "7".

    A float too large to hold every whole number keeps its exponent, and is no id.
    """
    match value:
        case str():
            return value
        case bool() | np.bool_():
            return "true" if value else "false"
        case list():
            return ",".join(sorted(as_text(item).strip() for item in value if item is not None))
        case float() | np.floating():
            if abs(float(value)) >= (2**24 if isinstance(value, np.float32) else 2**53):
                return f"{value:.16e}" if np.isfinite(value) else ""
            return "" if value != value else str(int(value) if value.is_integer() else value)
        case Decimal() if value.is_finite() and abs(value.adjusted()) < _DECIMAL_DIGITS:
            return text.rstrip("0").rstrip(".") if "." in (text := f"{value:f}") else text
        case bytes() | bytearray():
            return _bytes_as_text(bytes(value))
    return "" if value is None or value != value else str(value)


def _bytes_as_text(value: bytes) -> str:
    """Older writers store text as bytes. Other bytes are a UUID, or else hexadecimal digits."""
    with suppress(UnicodeDecodeError):
        if not _CONTROL.search(value):
            return value.decode()
    return str(UUID(bytes=value)) if len(value) == 16 else value.hex()


def hash_text(text: str) -> np.uint64:
    return hash_strings(Strings.of([text]))[0]


def hash_column(
    column: pl.Series, prepare: Callable[[pl.Series], pl.Series] = lambda texts: texts
) -> Array:
    """The hash of each text, after `prepare`."""
    if column.estimated_size() <= _COPIED_BYTES:
        return hash_strings(Strings.of_column(prepare(column)))
    # The ads of a request share one copy of its texts. Preparing or hashing would copy it for each.
    _, firsts, text_of = np.unique(column.hash().to_numpy(), return_index=True, return_inverse=True)
    return hash_strings(Strings.of_column(prepare(column[firsts])))[text_of]


def _age_band_hashes(ages: pl.Series) -> Array:
    """An age that is not a number is taken to be a band already."""
    years = ages.cast(pl.Float64, strict=False).to_numpy()
    bands = hash_strings(Strings.of([*_AGE_BANDS.values(), _OLDEST_BAND]))
    banded = bands[np.searchsorted(list(_AGE_BANDS), years, side="right")]
    return np.where(np.isnan(years), hash_column(ages), banded)


def _hash_field(name: str, texts: pl.Series | Sequence[str]) -> Array:
    """An age counts by its band, and a query by its normal form. The log's texts are stripped."""
    if isinstance(texts, pl.Series):
        if name == "age":
            return _age_band_hashes(texts)
        return hash_column(texts, normalize_column) if name == "query" else hash_column(texts)
    if name == "age":
        return _age_band_hashes(pl.Series(list(map(str.strip, texts))))
    return hash_strings(Strings.of(map(normalize if name == "query" else str.strip, texts)))


def hash_fields(rows: pl.DataFrame, fields: tuple[str, ...]) -> Array:
    """uint64 [field, row]. A column that `rows` lacks is missing throughout."""
    hashes = np.zeros((len(fields), len(rows)), np.uint64)
    for index, field in enumerate(fields):
        if (name := "age" if field == "age_band" and "age" in rows else field) in rows:
            hashes[index] = _hash_field(name, rows[name])
    return hashes


def hash_request(columns: Mapping[str, Sequence[str]], fields: tuple[str, ...]) -> Array:
    """`hash_fields` for a lookup's few rows, where making a frame would cost more than hashing."""
    hashes = np.zeros((len(fields), len(next(iter(columns.values())))), np.uint64)
    for name, texts in columns.items():
        place = fields.index("age_band" if name == "age" else name)
        hashes[place] = (
            _hash_one(name, texts[0]) if is_one_text(texts) else _hash_field(name, texts)
        )
    return hashes


def is_one_text(texts: Sequence[str]) -> bool:
    """Whether all rows have the same text, such as a page's query, short enough to cache."""
    return 0 < len(texts) == texts.count(texts[0]) and len(texts[0]) <= _CACHED_CHARACTERS


@lru_cache(maxsize=4096)
def _hash_one(name: str, text: str) -> np.uint64:
    return _hash_field(name, [text])[0]
