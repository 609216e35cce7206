"""The form in which texts are compared: NFKC, case folded, with single spaces between words."""

import unicodedata

import polars as pl

# Matches unless the text is printable ASCII with single inner spaces, where lowering is enough.
_NEEDS_MORE = r"[^ -~]|  |^ | $"


def normalize(text: str) -> str:
    if not text.isascii():
        # Folding can undo composition, hence the second pass.
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(text.lower().split() if text.isascii() else text.split())


def normalize_column(column: pl.Series) -> pl.Series:
    """`normalize` of each text. Nulls stay null."""
    column = column.cast(pl.String)
    lowered = column.str.to_lowercase()
    rows = column.str.contains(_NEEDS_MORE).arg_true()
    if rows.is_empty():
        return lowered
    # Polars has no case folding, and its Unicode tables are not Python's.
    others = column.gather(rows)
    distinct = others.unique()
    normal = pl.Series([normalize(text) for text in distinct.to_list()], dtype=pl.String)
    return lowered.scatter(rows, others.replace_strict(distinct, normal))
