"""A worker's account of itself, in either wiring: its heartbeat, and the events in its log."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from confluent_kafka import TopicPartition
from confluent_kafka.admin import OffsetSpec
from msgspec.structs import asdict, replace

from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.locks import exclusive
from clickloom_featurestore.log.manifest import Manifest, Tallies
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings import KafkaSettings
from clickloom_workers.kafka.client import open_admin
from clickloom_workers.kafka.marks import Partition
from clickloom_workers.kafka.source import SOURCE, Position
from clickloom_workers.monitoring.heartbeat import (
    LOCK,
    Heartbeat,
    TableUse,
    last_heartbeat,
    write_heartbeat,
)
from clickloom_workers.monitoring.logs import log_event
from clickloom_workers.pipeline import Pipeline

_BEAT_S = 5.0
_RECENT_BEATS = 180


class _Lag:
    """Committed offsets against the ends of the input topics. It never waits for a broker."""

    def __init__(self, kafka: KafkaSettings) -> None:
        client = kafka.client | {"allow.auto.create.topics": False}  # asking would create them
        self._admin, self._topics = open_admin(replace(kafka, client=client)), kafka.topics
        self._offsets: dict[Partition, int] = {}
        self._ends: dict[Any, Future[Any]] = {}
        self.by_topic: dict[str, int] = {}
        self.brokers_answer = True

    def update(self, manifest: Manifest) -> None:
        """Take the answer to the last question, and ask the next."""
        self._admin.poll(0)
        if not all(end.done() for end in self._ends.values()):
            return
        self.brokers_answer = not any(end.exception() for end in self._ends.values())
        lag = Counter[str]()
        for at, end in self._ends.items() if self.brokers_answer else ():
            lag[at.topic] += max(end.result().offset - self._offsets[at.topic, at.partition], 0)
        self.by_topic = dict(lag)
        self._offsets = Position.of(manifest.sources.get(SOURCE, {})).offsets
        latest: Any = OffsetSpec.latest()
        asked = {TopicPartition(*at): latest for at in self._offsets if at[0] in self._topics}
        self._ends = self._admin.list_offsets(asked, request_timeout=10) if asked else {}


class Pulse:
    def __init__(self, project: Project) -> None:
        self._project, self._lag = project, _Lag(project.settings.kafka)
        self._earlier = deque[tuple[float, Tallies]](maxlen=_RECENT_BEATS)
        self._began_s, self._in_outage = time.monotonic(), False
        last = last_heartbeat(project)
        self._recovering = last is not None and last.state != "stopped"

    def beat(self, pipeline: Pipeline) -> None:
        """Call after each batch. Mostly it only reads the clock."""
        now_s = time.monotonic()
        if self._earlier and now_s < self._earlier[-1][0] + _BEAT_S:
            return
        manifest = pipeline.manifest
        if not self._earlier:
            self._log_start(manifest.tallies, now_s - self._began_s)
        self._earlier.append((now_s, manifest.tallies))
        self._lag.update(manifest)
        then_s, then = self._earlier[0]
        beat = Heartbeat(
            time_s=time.time(),
            state="running",
            lag=self._lag.by_topic,
            brokers_answer=self._lag.brokers_answer,
            tables={
                name: TableUse(store.lookups, store.cold_reads, store.evictions)
                for name, store in pipeline.stores.items()
            },
            recent=manifest.tallies.plus(then, -1),
            recent_s=now_s - then_s,
        )
        write_heartbeat(self._project, beat)
        self._log_outage()

    def _log_start(self, tallies: Tallies, seconds: float) -> None:
        counted = f"with {tallies.impressions:,} impressions counted"
        event, message = "started", f"The worker is running, {counted}."
        if self._recovering:
            event, message = "recovered", f"Recovered from an unclean stop, {counted}."
        log_event(event, message, seconds=round(seconds, 3), **asdict(tallies))

    def _log_outage(self) -> None:
        outage = read_labels(self._project).outage
        if outage and not self._in_outage:
            message = "The click stream has died or collapsed. Nothing is learned until it is back."
            log_event("clicks_stopped", message, logging.ERROR, **asdict(outage))
        elif self._in_outage and not outage:
            log_event("clicks_resumed", "The click stream is back.")
        self._in_outage = outage is not None


@contextmanager
def open_pulse(project: Project) -> Iterator[Pulse]:
    """The caller holds the writer lock."""
    with exclusive(project.state / LOCK):
        pulse = Pulse(project)
        write_heartbeat(project, Heartbeat(time_s=time.time(), state="starting"))
        yield pulse
        write_heartbeat(project, Heartbeat(time_s=time.time(), state="stopped"))
