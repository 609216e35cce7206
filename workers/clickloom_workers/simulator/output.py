"""A simulated log as JSON: to a file, or to Kafka."""

import gzip
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import polars as pl
from confluent_kafka import KafkaError, Message, Producer

from clickloom_featurestore.concurrency.prefetch import prefetched
from clickloom_featurestore.settings.families import AD_FIELDS
from clickloom_models.errors import ClickloomError
from clickloom_workers.simulator.traffic import Chunk, Traffic, clicks_of

Layout = Literal["impressions", "requests"]
_FLUSH_SECONDS = 60
# Few enough that the buffers stay in cache.
_LINES_PER_WRITE = 2_000


@dataclass(frozen=True, slots=True)
class Counts:
    impressions: int
    clicks: int


def write_events(
    market: Traffic, path: Path | str, *, truth: bool = False, layout: Layout = "impressions"
) -> Counts:
    """Write JSON Lines in time order, gzipped if the name ends in .gz.

    `truth` adds `true_probability` to each impression, or to each entry of a request's `ads`.
    """
    if layout not in ("impressions", "requests"):
        raise ClickloomError(f'The layout is {layout!r}. Choose "impressions" or "requests".')
    path = Path(path)
    # Without mtime=0, the same log would have other bytes each time.
    opener = partial(gzip.GzipFile, compresslevel=1, mtime=0) if path.suffix == ".gz" else open
    announced = pl.Series("ad_id", [], pl.String)
    clicks = 0
    try:
        with opener(path, "wb") as file:
            for chunk in prefetched(market.chunks()):
                if layout == "impressions":
                    records = _impression_records(chunk, truth)
                else:
                    ads = chunk.impressions.filter(
                        pl.col("ad_id").is_first_distinct(),
                        ~pl.col("ad_id").is_in(announced.implode()),
                    )
                    announced.append(ads["ad_id"])
                    records = _request_records(chunk, ads, truth)
                for lines in records.select("json").iter_slices(_LINES_PER_WRITE):
                    file.write(lines.write_csv(include_header=False, quote_style="never").encode())
                clicks += len(chunk.clicks)
    except OSError as error:
        raise ClickloomError(
            f"Cannot write {path}: {error.strerror}. Choose a writable place with room."
        ) from error
    return Counts(market.impressions, clicks)


def produce_events(
    market: Traffic,
    producer: Producer,
    impressions_topic: str,
    clicks_topic: str,
    *,
    rate: float | None = None,
) -> Counts:
    """Produce the log, keyed by impression id, and wait until Kafka has all of it.

    With `rate`, that many impressions go out each second, stamped with the wall clock. Clicks keep
    their real delays, so those not yet due at the last impression are never sent.
    """
    if rate is not None and not rate > 0:
        raise ClickloomError(f"The rate is {rate}. Give impressions a second, above 0.")
    topics = {"impression": impressions_topic, "click": clicks_topic}
    clicks = 0
    for chunk in market.chunks() if rate is None else _live(market, rate):
        records = _impression_records(chunk, truth=False)
        for kind, key, value in records.select("type", "key", "json").iter_rows():
            while True:
                try:
                    producer.produce(topics[kind], value, key, on_delivery=_check_delivery)
                    break
                except BufferError:
                    producer.poll(0.1)
        producer.poll(0)
        clicks += len(chunk.clicks)
    if undelivered := producer.flush(_FLUSH_SECONDS):
        raise ClickloomError(
            f"Kafka had not taken {undelivered} events after {_FLUSH_SECONDS} s. "
            "Check that the broker is running at the address given."
        )
    return Counts(market.impressions, clicks)


def _check_delivery(error: KafkaError | None, message: Message) -> None:
    if error is not None:
        raise ClickloomError(
            f"Kafka did not take an event for {message.topic()}: {error.str()}. "
            "Check the broker's address, and that the topic exists and may be written."
        )


def _live(market: Traffic, rate: float) -> Iterator[Chunk]:
    """The log a tenth of a second at a time, each part released when its last page is due."""
    timestamp = pl.col("timestamp")
    start = time.time()
    step = max(1, round(min(rate, market.impressions) / 10))
    sent = 0
    waiting: list[pl.DataFrame] = []
    for chunk in market.chunks():
        page_row = pl.int_range(sent, sent + pl.len()) - pl.col("position") + 1
        due = (
            ((start + page_row / rate) * 1000).cast(pl.Int64).cast(chunk.clicks["timestamp"].dtype)
        )
        restamped = chunk.impressions.with_columns(
            timestamp=due, click_timestamp=due + (pl.col("click_timestamp") - timestamp)
        )
        sent += len(restamped)
        clicks = pl.concat([*waiting, clicks_of(restamped)])
        for part in restamped.iter_slices(step):
            now = part["timestamp"][-1]
            time.sleep(max(0, now.timestamp() - time.time()))
            yield Chunk(part, clicks.filter(timestamp <= now))
            clicks = clicks.filter(timestamp > now)
        waiting = [clicks]


def _impression_records(chunk: Chunk, truth: bool) -> pl.DataFrame:
    impressions = chunk.impressions.drop(
        "click_timestamp", *([] if truth else ["true_probability"])
    )
    return _in_time_order(
        _encode("impression", impressions, key="impression_id"),
        _encode("click", chunk.clicks.select("impression_id", "timestamp"), key="impression_id"),
    )


def _request_records(chunk: Chunk, new_ads: pl.DataFrame, truth: bool) -> pl.DataFrame:
    """An ad is announced just before the request that first shows it, with the same timestamp."""
    ads = new_ads.select("timestamp", "ad_id", *AD_FIELDS)
    per_ad = ("impression_id", "position", "ad_id", "true_probability", "click_timestamp")
    requests = chunk.impressions.group_by("request_id", maintain_order=True).agg(
        pl.exclude(*per_ad, *AD_FIELDS).first(),
        ads=pl.struct("ad_id", *(["true_probability"] if truth else [])),
    )
    return _in_time_order(
        _encode("ad", ads, key="ad_id"),
        _encode("request", requests, key="request_id"),
        _encode("click", chunk.clicks.drop("impression_id"), key="request_id"),
    )


def _encode(kind: str, events: pl.DataFrame, key: str) -> pl.DataFrame:
    kind_column = pl.lit(kind).alias("type")
    written = events.select(kind_column, pl.all()).with_columns(
        pl.col("timestamp").dt.replace_time_zone(None).dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ")
    )
    return events.select(
        kind_column, "timestamp", key=key, json=written.to_struct().struct.json_encode()
    )


def _in_time_order(*records: pl.DataFrame) -> pl.DataFrame:
    return pl.concat(records).sort("timestamp", maintain_order=True)
