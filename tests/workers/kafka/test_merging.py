"""Timestamp outliers in a replay of several partitions."""

import time
from contextlib import closing
from threading import Event

import polars as pl
import pytest

from clickloom_workers.kafka.source import KafkaSource
from tests.workers.kafka.streams import START_S, Stream, shown

_COUNT = 3000
OUTLIERS = {
    "none": lambda number: False,
    "the first": lambda number: number == 0,
    "one": lambda number: number == 500,
    "a page": lambda number: 500 <= number < 520,
    "one in a hundred": lambda number: number % 100 == 50,
}


@pytest.mark.parametrize("name", OUTLIERS)
def test_outliers_leave_the_order_exact_and_the_watermark_behind(broker, tmp_path, name):
    """Partition 0 has each ad a second before partition 1 shows it. Both skip a month halfway."""
    stream = Stream(broker, tmp_path, partitions=2)
    stream.set({"kafka.client.max_partition_fetch_bytes": 4096, "join.memory": "3MiB"})
    ads, impressions = [], []
    for number in range(_COUNT):
        time_s = START_S + 2 * number + 30 * 86_400 * (2 * number >= _COUNT)
        if OUTLIERS[name](number):
            ads.append(shown(f"outlier{number}", timestamp=int(time.time())))
        ads.append({"type": "ad", "ad_id": number, "title": "t" * 300, "timestamp": time_s})
        impressions.append(shown(number, ad_id=number, timestamp=time_s + 1))
    stream.send(ads, partition=0)
    stream.send(impressions, partition=1)
    manifest = stream.project.manifest()
    with closing(KafkaSource(stream.project.settings, manifest, None, False)) as source:
        batches = list(source.batches(Event(), True))

    usual = [each.events.filter(pl.col("ad_id") != "a")["time_us"].to_list() for each in batches]
    times_us = [time_us for some in usual for time_us in some]
    assert len(times_us) == 2 * _COUNT and times_us == sorted(times_us)
    passed = 0
    for batch, some in zip(batches, usual, strict=True):
        passed += len(some)
        assert passed == len(times_us) or batch.watermark_us <= times_us[passed]
    assert batches[-1].watermark_us > times_us[-200]
