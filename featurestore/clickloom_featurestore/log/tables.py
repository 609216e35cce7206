"""The log's tables. Each row also has `seq`, its number in order of arrival."""

from typing import Any

import polars as pl

from clickloom_featurestore.log.manifest import (
    CATALOGUE,
    CATALOGUE_REDO,
    CLICKS,
    DEAD_LETTERS,
    FORGOTTEN,
    IMPRESSIONS,
    JOIN_REDO,
    UNJOINED,
)
from clickloom_featurestore.settings.families import text_fields
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES

REDO_SCHEMA = pl.Schema(
    {
        "key": pl.UInt64,
        "slot": pl.UInt8,
        "first": pl.UInt64,
        "second": pl.UInt64,
        "tag": pl.UInt32,
        "spare": pl.UInt16,
    }
)
CLICK_SCHEMA = pl.Schema({"time_us": pl.Int64, "id": pl.UInt64, "click_us": pl.Int64})
CATALOGUE_SCHEMA = pl.Schema(
    {
        "time_us": pl.Int64,
        "ad_id": pl.String,
        "field": pl.String,
        "value": pl.String,
        "undated": pl.Boolean,  # the record had no timestamp, and `time_us` is its arrival
    }
)
REJECT_SCHEMA = pl.Schema(
    {
        "place": pl.String,
        "cause": pl.String,
        "detail": pl.String,
        "record": pl.Binary,
        "key": pl.Binary,  # of its Kafka message, if any
    }
)


def schemas(attributes: tuple[str, ...]) -> dict[str, pl.Schema]:
    impressions: dict[str, Any] = {
        "time_us": pl.Int64,
        "id": pl.UInt64,
        "position": pl.Int32,
        **dict.fromkeys(text_fields(attributes), pl.String),
        "given": pl.UInt8,  # a bit for each ad field that it came with; null in format 1
        **dict.fromkeys(SIMILARITY_FEATURES, pl.Float32),
    }
    return {
        IMPRESSIONS: pl.Schema(impressions),
        CLICKS: CLICK_SCHEMA,
        CATALOGUE: CATALOGUE_SCHEMA,
        DEAD_LETTERS: pl.Schema({"time_us": pl.Int64(), **REJECT_SCHEMA}),  # when it was rejected
        UNJOINED: pl.Schema({"time_us": pl.Int64(), **REDO_SCHEMA}),
        FORGOTTEN: pl.Schema({"time_us": pl.Int64, "user": pl.UInt64}),
        JOIN_REDO: REDO_SCHEMA,
        CATALOGUE_REDO: REDO_SCHEMA,
    }
