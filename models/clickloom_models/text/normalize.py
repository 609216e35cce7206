"""The form in which texts are compared: NFKC, case folded, with single spaces between words."""

import unicodedata

import polars as pl

# Matches unless the text is printable ASCII with single inner spaces, where lowering is enough.
_NEEDS_MORE = r"[^ -~]|  |^ | $"
_LONG_BYTES = 256


def normalize(text: str) -> str:
    if not text.isascii():
        # Folding can undo composition, hence the second pass.
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(text.lower().split() if text.isascii() else text.split())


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
    rows = column.str.contains(_NEEDS_MORE).arg_true()
    if rows.is_empty():
        return lowered
    # Polars has no case folding, and its Unicode tables are not Python's.
    others = column.gather(rows)
    distinct = others.unique()
    normal = pl.Series([normalize(text) for text in distinct.to_list()], dtype=pl.String)
    return lowered.scatter(rows, others.replace_strict(distinct, normal))
