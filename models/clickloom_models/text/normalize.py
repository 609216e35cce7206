"""The forms in which texts are compared: one to split into words, and one for a query's key."""

import unicodedata

import polars as pl

from clickloom_models.text.characters import code_points

# Matches unless lowering is enough: printable ASCII with single inner spaces and no backtick.
NOT_PLAIN = r"[^ -_a-~]|  |^ | $"
_LONG_BYTES = 256
# Quotation marks, spacing accents, primes, modifier letters, and Armenian's and Hebrew's own.
_APOSTROPHES = "2018-2019 201b 60 b4 1ffd 2032 2035 2b9 2bb-2bd a78c 55a 5f3"
# Unicode's Default_Ignorable_Code_Point, spelled out so that every Python gives the same keys.
_IGNORABLE = (
    "ad 34f 61c 115f-1160 17b4-17b5 180b-180f 200b-200f 202a-202e 2060-206f 3164 fe00-fe0f feff "
    "ffa0 fff0-fff8 1bca0-1bca3 1d173-1d17a e0000-e0fff"
)
_KEY_FOLDS = dict.fromkeys(code_points(_APOSTROPHES), "'") | dict.fromkeys(code_points(_IGNORABLE))


def fold_case(text: str) -> str:
    """NFKC, case folded, with single spaces between words. Turkish İ becomes a plain i."""
    if text.isascii():
        return " ".join(text.lower().split())
    folded = unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i")
    return " ".join(unicodedata.normalize("NFKC", folded).split())  # folding can undo composition


def normalize(text: str) -> str:
    """`fold_case`, with one apostrophe for all its look-alikes, and no invisible characters."""
    # NFKC takes some look-alikes apart and makes others, so they are replaced before and after.
    return fold_case(text.translate(_KEY_FOLDS)).translate(_KEY_FOLDS)


def normalize_column(column: pl.Series) -> pl.Series:
    """`normalize` of each text. Nulls stay null."""
    column = column.cast(pl.String)
    if column.estimated_size() <= _LONG_BYTES * len(column):
        return _normalize_each(column)
    # The rows of a request share one copy of its query, and so do their results.
    runs = column.rle_id()
    return _normalize_each(column.filter(runs.is_first_distinct())).gather(runs)


def _normalize_each(column: pl.Series) -> pl.Series:
    lowered = column.str.to_lowercase()
    rows = column.str.contains(NOT_PLAIN).arg_true()
    if rows.is_empty():
        return lowered
    # Polars has no case folding, and its Unicode tables are not Python's.
    others = column.gather(rows)
    distinct = others.unique()
    normal = pl.Series([normalize(text) for text in distinct.to_list()], dtype=pl.String)
    return lowered.scatter(rows, others.replace_strict(distinct, normal))
