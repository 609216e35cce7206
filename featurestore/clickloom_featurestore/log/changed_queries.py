"""The logged queries that format 1 counted under other keys.

Its normal form kept curly apostrophes, invisible characters and the dot of a capital İ.
"""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_models.errors import ClickloomError
from clickloom_models.text.normalize import NOT_PLAIN, normalize


def format_1_form(query: str) -> str:
    folded = unicodedata.normalize("NFKC", query).casefold()
    return " ".join(unicodedata.normalize("NFKC", folded).split())


def rows_with_changed_queries(log: Log) -> Iterator[pl.DataFrame]:
    """The impressions whose query has another key now, a file at a time. None after format 1."""
    query = pl.col("query")
    for segment in log.manifest.table(IMPRESSIONS).segments if log.manifest.format == 1 else ():
        rows = log.scan(IMPRESSIONS, [segment])
        unusual = rows.select(query.unique()).filter(query.str.contains(NOT_PLAIN)).collect()
        if changed := [each for each in unusual["query"] if normalize(each) != format_1_form(each)]:
            yield rows.filter(query.is_in(changed)).collect()


def has_changed_queries(log: Log) -> bool:
    try:  # a reader asks this as it starts, and should not wait for every column to be checked
        return next(rows_with_changed_queries(replace(log, checks_content=False)), None) is not None
    except pl.exceptions.PolarsError, pl.exceptions.PanicException:
        return next(rows_with_changed_queries(log), None) is not None  # names the damaged file


def require_current_keys(log: Log) -> None:
    """Stored counters would give too little for those queries, and for their plain spellings."""
    if has_changed_queries(log):
        raise ClickloomError(
            f"{log.folder.parent} has an older format, which counted some of its queries under "
            "other keys. Run `clickloom migrate`, or start a worker of this version."
        )
