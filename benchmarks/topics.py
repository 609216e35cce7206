"""Filling a topic, and pointing a project at it."""

import time
from collections import deque
from collections.abc import Iterable
from itertools import cycle, islice, repeat
from pathlib import Path

from confluent_kafka import Producer
from msgspec.structs import astuple

from benchmarks.inputs import lines_of
from benchmarks.timing import BenchmarkError
from clickloom_featurestore.project import Project
from infra.broker import Broker

_AT_ONCE = 50_000
_BURST_S = 0.04


def kafka_project(folder: Path, broker: Broker, topic: str, more: str = "") -> Project:
    """The default settings, with impressions and clicks in one topic."""
    folder.mkdir(exist_ok=True)
    (folder / "clickloom.toml").write_text(
        f'[kafka]\nbootstrap_servers = "{broker.bootstrap_servers}"\ngroup_id = "{topic}"\n'
        f'impressions_topic = "{topic}"\nclicks_topic = "{topic}"\n{more}'
    )
    return Project.open(folder)


def counted(project: Project) -> int:
    """The events that it has committed."""
    return sum(astuple(project.manifest().event_counts))


def _producer(servers: str, **settings: object) -> Producer:
    def refused(error: object, _: object) -> None:
        raise BenchmarkError(f"Kafka did not take an event: {error}")

    always = {"bootstrap.servers": servers, "queue.buffering.max.messages": 0}
    always |= {"enable.idempotence": True, "delivery.report.only.error": True}
    return Producer(always | {"on_delivery": refused, "compression.type": "lz4"} | settings)


def _flush(producer: Producer) -> None:
    if producer.flush(120):
        raise BenchmarkError("Kafka did not take every event.")


def fill(
    broker: Broker,
    topic: str,
    lines: Iterable[bytes],
    partitions: int = 1,
    key: bytes | None = None,
) -> int:
    """Deal the lines to the partitions in turn, in LZ4 batches. Returns how many there were."""
    producer = _producer(broker.bootstrap_servers, **{"linger.ms": 50})
    lines, turns, sent = iter(lines), cycle(range(partitions)), 0
    while some := list(islice(lines, _AT_ONCE)):
        deque(map(producer.produce, repeat(topic), some, repeat(key), turns), maxlen=0)
        sent += len(some)
        while len(producer) > 4 * _AT_ONCE:
            producer.poll(0.01)
    _flush(producer)
    return sent


def feed(servers: str, topic: str, lines: Iterable[bytes], rate: float) -> None:
    """Send `rate` lines a second, in bursts, to leave the cores to what is measured."""
    producer, lines, sent = _producer(servers), iter(lines), 0
    started_s = time.monotonic()
    while some := list(islice(lines, max(round(rate * _BURST_S), 1))):
        sent += len(some)
        time.sleep(max(0, started_s + sent / rate - time.monotonic()))
        deque(map(producer.produce, repeat(topic), some), maxlen=0)
        producer.poll(0)
    _flush(producer)


def feed_from(servers: str, topic: str, parts: list[Path], first: int, rate: float) -> None:
    feed(servers, topic, islice(lines_of(parts), first, None), rate)
