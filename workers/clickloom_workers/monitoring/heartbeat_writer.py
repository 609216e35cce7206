"""A worker's account of itself, in either wiring: its heartbeat, and the events in its log."""

import logging
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager

from msgspec.structs import asdict

from clickloom_featurestore.labels import click_outage
from clickloom_featurestore.log.manifest import EventCounts, Manifest
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.locks import exclusive
from clickloom_workers.cluster.replica_state import replica_state
from clickloom_workers.kafka.source import SOURCE, Position
from clickloom_workers.kafka.watermark import Partition
from clickloom_workers.monitoring.checks import kafka_fault
from clickloom_workers.monitoring.heartbeat import (
    LOCK,
    Heartbeat,
    TableUse,
    last_heartbeat,
    write_heartbeat,
)
from clickloom_workers.monitoring.topic_ends import TopicEnds
from clickloom_workers.pipeline.pipeline import Pipeline
from clickloom_workers.runtime.logs import log_event

_BEAT_S = 5.0
_RECENT_BEATS = 180


class HeartbeatWriter:
    def __init__(self, project: Project, ends: TopicEnds) -> None:
        self._project, self._ends = project, ends
        self._kafka_fault: str | None = None
        self._earlier = deque[tuple[float, EventCounts]](maxlen=_RECENT_BEATS)
        self._began_s, self._in_outage = time.monotonic(), False
        self._offsets: dict[Partition, int] = {}
        self._has_caught_up = False
        last = last_heartbeat(project)
        self._recovering = last is not None and last.state != "stopped"

    def beat(self, pipeline: Pipeline) -> None:
        """Call after each batch. Mostly it only reads the clock."""
        now_s = time.monotonic()
        if self._earlier and now_s < self._earlier[-1][0] + _BEAT_S:
            return
        manifest = pipeline.manifest
        if not self._earlier:
            self._log_start(manifest.event_counts, now_s - self._began_s)
        self._earlier.append((now_s, manifest.event_counts))
        self._measure_lag(Position.of(manifest.sources.get(SOURCE, {})).offsets, now_s)
        then_s, then = self._earlier[0]
        beat = Heartbeat(
            time_s=time.time(),
            state="running",
            lag=self._ends.lag,
            has_caught_up=self._has_caught_up,
            brokers_answer=self._ends.brokers_answer,
            transactions_s=self._ends.transactions_s,
            lost=sum(replica.lost.values()) if (replica := replica_state(manifest)) else 0,
            tables={
                name: TableUse(store.lookups, store.cold_reads, store.evictions)
                for name, store in pipeline.stores.items()
            },
            recent=manifest.event_counts.plus(then, -1),
            recent_s=now_s - then_s,
        )
        write_heartbeat(self._project, beat)
        self._log_outage(manifest)
        if (fault := kafka_fault(beat)) and fault != self._kafka_fault:
            log_event("kafka_fault", fault, logging.ERROR)
        self._kafka_fault = fault

    def _measure_lag(self, offsets: dict[Partition, int], now_s: float) -> None:
        """On a busy stream the lag is never 0. Caught up is having read the last beat's lag."""
        self._ends.update(offsets, now_s)
        read = sum(offsets.get(at, then) - then for at, then in self._offsets.items())
        if self._ends.lag and sum(self._ends.lag.values()) <= read:
            self._has_caught_up = True
        self._offsets = offsets

    def _log_start(self, event_counts: EventCounts, seconds: float) -> None:
        counted = f"with {event_counts.impressions:,} impressions counted"
        event, message = "started", f"The worker is running, {counted}."
        if self._recovering:
            event, message = "recovered", f"Recovered from an unclean stop, {counted}."
        log_event(event, message, seconds=round(seconds, 3), **asdict(event_counts))

    def _log_outage(self, manifest: Manifest) -> None:
        outage = click_outage(manifest.labels, manifest)
        if outage and not self._in_outage:
            message = "The click stream has died or collapsed. Nothing is learned until it is back."
            log_event("clicks_stopped", message, logging.ERROR, **asdict(outage))
        elif self._in_outage and not outage:
            log_event("clicks_resumed", "The click stream is back.")
        self._in_outage = outage is not None


@contextmanager
def open_heartbeat_writer(
    project: Project, internal_topics: Collection[str] = ()
) -> Iterator[HeartbeatWriter]:
    """The caller holds the writer lock."""
    with (
        exclusive(project.state / LOCK),
        closing(TopicEnds(project.settings.kafka, internal_topics)) as ends,
    ):
        heartbeat = HeartbeatWriter(project, ends)
        write_heartbeat(project, Heartbeat(time_s=time.time(), state="starting"))
        yield heartbeat
        write_heartbeat(project, Heartbeat(time_s=time.time(), state="stopped"))
