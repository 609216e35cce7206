"""A made-up log to try clickloom on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl


def simulate(impressions: int = 100_000, *, seed: int = 0) -> pl.DataFrame:
    """Four weeks of sponsored search: one row an impression, with the column `clicked`.

    `Project.ingest` reads it with the default settings. The same arguments give the same rows.
    """
    import polars as pl

    from clickloom_workers.simulator.market import Market

    rows = pl.concat(chunk.impressions for chunk in Market(impressions, seed).chunks())
    clicked = pl.col("click_timestamp").is_not_null()
    return rows.with_columns(clicked=clicked).drop("click_timestamp", "true_probability")
