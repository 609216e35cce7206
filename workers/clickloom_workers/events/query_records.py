"""UBI's query records, which give the query to impressions that only have its `query_id`."""

import polars as pl

from clickloom_workers.events.batch import Kind

QUERY_SCHEMA = {"request_id": pl.String, "query": pl.String}


class QueryRecords:
    """Keeps the last `most` of them."""

    def __init__(self, most: int = 1 << 31) -> None:
        self._most = most
        self._known = pl.DataFrame(schema=QUERY_SCHEMA)
        self._missing = 0

    def add(self, records: pl.DataFrame) -> None:
        self._known = pl.concat([self._known, records], rechunk=len(records) < 1000).tail(
            self._most
        )

    def fill(self, events: pl.DataFrame) -> pl.DataFrame:
        lacking = pl.col("query").is_null() & (pl.col("kind") == Kind.IMPRESSION)
        if len(wanted := events.filter(lacking)["request_id"]):
            found = self._known.filter(pl.col("request_id").is_in(wanted.implode()))
            found = found.unique("request_id", keep="first")
            queries = pl.col("request_id").replace_strict(
                *found, default=None, return_dtype=pl.String
            )
            events = events.with_columns(query=pl.when(lacking).then(queries).otherwise("query"))
            self._missing += len(events.filter(lacking))
        return events

    def warnings(self) -> list[str]:
        warning = (
            "Some impressions have no user_query, and no query record with their query_id was read "
            "with them. They count with no query."
        )
        return [warning] if self._missing else []
