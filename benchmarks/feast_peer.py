"""What the benchmarks against stock Feast share: its repo, a Kafka feed, and timing calls."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from confluent_kafka import Producer
from feast import Entity, FeatureService, FeatureStore, FeatureView, FileSource, ValueType
from feast.data_format import ParquetFormat

from clickloom_featurestore.project import Project
from clickloom_workers.jobs.init import init_project
from infra.broker import Broker

CLICKLOOM = (sys.executable, "-m", "clickloom_workers")
_Request = TypeVar("_Request")


def stock_store(
    folder: Path, ours: FeatureStore, ttl: timedelta = timedelta(0), **stores: object
) -> FeatureStore:
    """A repo with no part of clickloom, and the views of `click_features` over Parquet files."""
    folder.mkdir()
    registry = {"path": "registry.db", "cache_ttl_seconds": 0}  # never reloaded
    config = {"project": "stock", "registry": registry, "entity_key_serialization_version": 3}
    (folder / "feature_store.yaml").write_text(json.dumps(config | stores))
    keys = ("user_id", "query", "ad_id")
    entities = {key: Entity(name=key, value_type=ValueType.STRING) for key in keys}
    views = []
    for projection in ours.get_feature_service("click_features").feature_view_projections:
        view = ours.get_feature_view(projection.name)
        path = str(folder / f"{view.name}.parquet")
        source = FileSource(
            path=path, timestamp_field="event_timestamp", file_format=ParquetFormat()
        )
        own = [entities[key] for key in view.join_keys]
        views.append(
            FeatureView(name=view.name, entities=own, schema=view.schema, source=source, ttl=ttl)
        )
    store = FeatureStore(str(folder))
    store.apply([*entities.values(), *views, FeatureService(name="click_features", features=views)])
    return store


def kafka_project(folder: Path, broker: Broker, topic: str) -> Project:
    folder.mkdir()
    (folder / "clickloom.toml").write_text(
        f'[kafka]\nbootstrap_servers = "{broker.bootstrap_servers}"\n'
        f'impressions_topic = "{topic}"\nclicks_topic = "{topic}"\n'
    )
    return init_project(folder)


def produce(servers: str, topic: str, lines: Iterable[bytes], rate: float | None = None) -> None:
    """Send the lines, `rate` a second or at once."""
    producer = Producer({"bootstrap.servers": servers, "queue.buffering.max.messages": 0})
    started = time.monotonic()
    for number, line in zip(count(), lines):
        producer.produce(topic, line)
        if number % 50 == 0:
            producer.poll(0)
            if rate:
                time.sleep(max(0, started + number / rate - time.monotonic()))
    if producer.flush(60):
        raise SystemExit("Kafka did not take every event")


@contextmanager
def running(*command: object, **options: Any) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is not None:
                raise SystemExit(f"{command} ended early, with status {process.returncode}")
            process.terminate()


def wait_for(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("gave up waiting for the worker")
        time.sleep(0.02)


def milliseconds(call: Callable[[_Request], object], requests: Sequence[_Request]) -> list[float]:
    times = []
    for request in requests:
        started = time.perf_counter()
        call(request)
        times.append((time.perf_counter() - started) * 1000)
    return times


def assert_same(ours: Any, theirs: Any, names: Iterable[str]) -> None:
    for name in names:
        mine, other = (np.array(side[name], np.float64) for side in (ours, theirs))
        np.testing.assert_allclose(mine, other, rtol=1e-6, atol=1e-9, err_msg=name)
