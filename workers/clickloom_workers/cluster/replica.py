"""The store role's source: the events topic, in its own order, so that all replicas agree."""

import time
from collections.abc import Iterator
from threading import Event
from typing import Any

import polars as pl
from confluent_kafka import KafkaError, TopicPartition

from clickloom_featurestore.log.manifest import Manifest
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.cluster.envelope import unpack
from clickloom_workers.cluster.origin import Origin
from clickloom_workers.cluster.replica_state import ReplicaState, as_progress, replica_state
from clickloom_workers.cluster.topics import Names
from clickloom_workers.events.batch import (
    BATCH_BYTES,
    Batch,
    batch_limit,
    event_schema,
    total_bytes,
)
from clickloom_workers.kafka.client import open_admin, open_consumer, poll, raise_if_final
from clickloom_workers.kafka.source import SOURCE, Position
from clickloom_workers.kafka.topics import TopicWatch

_IDLE_COMMIT_S = 60.0  # or an idle replica's offset would pass out of the topic's retention
_RESTORE = (
    "Move its state folder away, and then `clickloom restore` a backup of another replica, "
    "or name one in cluster.backup."
)


class ReplicaSource:
    def __init__(self, settings: Settings, manifest: Manifest, origin: Origin) -> None:
        self._names = names = Names.of(settings)
        member = replica_state(manifest)
        if member is None or member.name != names.cluster:
            if manifest.event_counts != origin.event_counts:
                raise ClickloomError(
                    f"Cluster {names.cluster} began with {origin.event_counts.impressions:,} "
                    f"impressions, and this state is another, with "
                    f"{manifest.event_counts.impressions:,}. "
                    f"{_RESTORE} To begin a cluster from this state, set a new cluster.name and "
                    "start this host first."
                )
            member = None
        self._offset, self._lost = (member.offset, dict(member.lost)) if member else (0, {})
        self._position = Position.of(manifest.sources.get(SOURCE, {}))
        self._limit = batch_limit(settings)
        self._nothing = Batch(pl.DataFrame(schema=event_schema(settings.attributes)))
        self._watermark_us, self._committed_s = 0, -_IDLE_COMMIT_S
        ids = {names.events: member.topic_id} if member else {}
        remedy = "Stop every worker, and begin again from one replica under a new cluster.name."
        self._topic = TopicWatch(open_admin(settings.kafka), {names.events}, ids, remedy)
        self._consumer = open_consumer(settings.kafka, f"{names.cluster}.store")

    def batches(self, stop: Event) -> Iterator[Batch]:
        while not self._topic.found_all and not stop.wait(0.02):
            self._topic.refresh()
        self._consumer.assign([TopicPartition(self._names.events, 0, self._offset)])
        while not stop.is_set():
            self._topic.refresh()
            messages, notices = poll(self._consumer, at_once=8)
            yield from self._grouped(messages)
            for notice in notices:
                self._heed(notice)
        if self._topic.found_all:
            self._committed_s = -_IDLE_COMMIT_S
            yield self._joined([])

    def close(self) -> None:
        self._consumer.close()

    def _grouped(self, messages: list[Any]) -> Iterator[Batch]:
        parts: list[Batch] = []
        events = size = 0
        for message in messages:
            batch, since, position = unpack(message.value(), self._nothing)
            own_size = total_bytes(batch.events) + total_bytes(batch.rejects)
            if parts and (
                events + len(batch.events) > self._limit or size + own_size > BATCH_BYTES
            ):
                yield self._joined(parts)
                parts, events, size = [], 0, 0
            parts.append(batch)
            events, size = events + len(batch.events), size + own_size
            self._offset = message.offset() + 1
            self._watermark_us = batch.watermark_us or self._watermark_us
            self._count_lost(since, position)
            self._position = self._position.merged_with(position)
        yield self._joined(parts)

    def _count_lost(self, since: Position, position: Position) -> None:
        """Aborting a hanging transaction drops its batch, even if its offsets were committed."""
        before = dict(self._lost)
        for at in position.offsets:
            name = f"{at[0]}/{at[1]}"
            if at not in since.offsets:  # it is read from its start again
                self._lost.pop(name, None)
            elif (gap := since.offsets[at] - self._position.offsets.get(at, 0)) > 0:
                self._lost[name] = self._lost.get(name, 0) + gap
        if self._lost != before:
            self._committed_s = -_IDLE_COMMIT_S

    def _joined(self, parts: list[Batch]) -> Batch:
        parts, progress = [part for part in parts if not part.is_empty], {}
        if parts or time.monotonic() > self._committed_s + _IDLE_COMMIT_S:
            topic_id, self._committed_s = self._topic.ids[self._names.events], time.monotonic()
            member = ReplicaState(self._names.cluster, topic_id, self._offset, self._lost)
            progress = as_progress(member) | {SOURCE: self._position.stored()}
        parts = parts or [self._nothing]
        return Batch(
            pl.concat(part.events for part in parts),
            pl.concat(part.rejects for part in parts),
            sum(part.ignored for part in parts),
            dict(progress),
            self._watermark_us,
            sum(part.previews for part in parts),
        )

    def _heed(self, notice: Any) -> None:
        error = notice.error()
        if error.code() == KafkaError._AUTO_OFFSET_RESET:
            raise ClickloomError(
                f"Topic {self._names.events} no longer holds offset {self._offset}: this replica "
                f"is new, or was away for longer than cluster.retention. {_RESTORE}"
            )
        if error.code() == KafkaError._PARTITION_EOF:
            self._offset = max(self._offset, notice.offset())  # past a transaction's closing marker
        else:
            raise_if_final(error)
