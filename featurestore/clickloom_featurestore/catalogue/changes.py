"""What an ad's fields were at a past moment, from the log of their changes."""

import polars as pl


def values_as_of(changes: pl.LazyFrame, asked: pl.DataFrame) -> pl.Series:
    """For each `ad_id`, `field` and `time_us`, the newest value stamped no later, or null."""
    wanted = pl.col("ad_id").is_in(asked["ad_id"].unique().implode())
    known = changes.filter(wanted).select("time_us", "ad_id", "field", "value")
    return (
        asked.lazy()
        .with_row_index()
        .sort("time_us")
        .join_asof(
            known.sort("time_us", maintain_order=True),
            on="time_us",
            by=["ad_id", "field"],
            check_sortedness=False,
        )
        .sort("index")
        .collect()["value"]
    )
