"""Batches from every partition of the input topics. The offsets are kept in our own commit."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from threading import Event
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import msgspec
from confluent_kafka import OFFSET_BEGINNING, KafkaException, TopicPartition

from clickloom_featurestore.log.manifest import Manifest
from clickloom_featurestore.settings.settings import Settings
from clickloom_workers.events.batch import Batch
from clickloom_workers.kafka.client import open_admin, open_consumer
from clickloom_workers.kafka.continuity import Fingerprints
from clickloom_workers.kafka.dead_letters import DeadLetterTopic
from clickloom_workers.kafka.reader import TopicReader
from clickloom_workers.kafka.topics import TopicWatch
from clickloom_workers.kafka.watermark import Partition, Watermark

SOURCE = "kafka"


class Position(NamedTuple):
    """Where reading resumes. Stored by topic, and within `offsets` and `read` by partition."""

    topic_ids: dict[str, str]
    offsets: dict[Partition, int]
    fingerprints: Mapping[Partition, Fingerprints] = MappingProxyType({})

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        def by_partition(name: str) -> dict[Partition, Any]:
            return {
                (topic, int(partition)): value
                for topic, each in stored.items()
                for partition, value in each.get(name, {}).items()
            }

        ids = {topic: each["id"] for topic, each in stored.items()}
        read = msgspec.convert(by_partition("read"), dict[Partition, Fingerprints])
        return cls(ids, by_partition("offsets"), read)

    def merged_with(self, newer: Position) -> Position:
        """What is known of a topic that has been recreated since is dropped."""
        ids = self.topic_ids | newer.topic_ids
        kept = {at: o for at, o in self.offsets.items() if ids[at[0]] == self.topic_ids[at[0]]}
        read = {
            at: each
            for at, each in self.fingerprints.items()
            if at in kept and at not in newer.offsets
        }
        return Position(ids, kept | newer.offsets, {**read, **newer.fingerprints})

    def stored(self) -> dict[str, Any]:
        read = {at: list(map(list, each)) for at, each in self.fingerprints.items()}
        return {
            topic: {
                "id": topic_id,
                "offsets": {str(at[1]): o for at, o in self.offsets.items() if at[0] == topic},
                "read": {str(at[1]): each for at, each in read.items() if at[0] == topic},
            }
            for topic, topic_id in self.topic_ids.items()
        }


class KafkaSource:
    def __init__(
        self, settings: Settings, manifest: Manifest, format: str | None, reset_offsets: bool
    ) -> None:
        self._kafka = kafka = settings.kafka
        self._letters = DeadLetterTopic(kafka)
        self._stored = manifest.sources.get(SOURCE, {})
        self._start = Position.of({} if reset_offsets else self._stored)
        self._topics = TopicWatch(open_admin(kafka), kafka.topics, self._start.topic_ids)
        self._consumer = open_consumer(kafka, kafka.group_id)
        self._reader = TopicReader(self._consumer, settings, format)
        self._watermark = Watermark(settings.join.lateness.us, manifest.newest_us, time.time())

    def batches(self, stop: Event, until_caught_up: bool) -> Iterator[Batch]:
        """A batch every fraction of a second, empty if nothing came."""
        is_caught_up = False
        while not stop.is_set():
            self._assign_new_partitions()
            self._reader.fetch()
            batch = self._reader.release(stop_at_end=until_caught_up)
            progress = list(self._reader.progress.values())
            reached = Position(self._topics.ids, self._reader.offsets, self._reader.fingerprints)
            stored = self._start.merged_with(reached).stored()
            if stored != self._stored:
                batch, self._stored = replace(batch, progress={SOURCE: stored}), stored
            self._letters.send(batch.rejects, stop)
            if self._topics.found_all:
                batch = replace(batch, watermark_us=self._watermark.time_us(progress, time.time()))
            unread = self._reader.lag + sum(each.held for each in progress)
            was_caught_up, is_caught_up = is_caught_up, unread <= len(batch.events)
            # Caught up twice in a row, so that a backlog's last batch is not taken for live.
            yield from replace(batch, is_live=was_caught_up and is_caught_up).parts()
            finished = self._topics.found_all and not any(p.behind or p.held for p in progress)
            if until_caught_up and finished:
                return

    def report(self, manifest: Manifest) -> None:
        """Tell the group our committed offsets, for lag monitors. Nothing depends on them."""
        offsets = Position.of(manifest.sources.get(SOURCE, {})).offsets
        with suppress(KafkaException):
            listed = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
            self._consumer.commit(offsets=listed, asynchronous=True)

    def close(self) -> None:
        self._reader.close()

    def _assign_new_partitions(self) -> None:
        self._topics.refresh()
        for partition in self._topics.partitions - set(self._reader.progress):
            offset = self._start.offsets.get(partition, OFFSET_BEGINNING)
            self._reader.start(partition, offset, self._start.fingerprints.get(partition))
            self._consumer.incremental_assign([TopicPartition(*partition, offset)])
