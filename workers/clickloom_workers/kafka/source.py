"""Batches from every partition of the input topics. The offsets are kept in our own commit."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from threading import Event
from typing import Any, NamedTuple, Self

from confluent_kafka import OFFSET_BEGINNING, KafkaException, TopicPartition

from clickloom_featurestore.log.manifest import Manifest
from clickloom_featurestore.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events import Batch
from clickloom_workers.kafka.client import close_soon, open_admin, open_consumer, open_producer
from clickloom_workers.kafka.dead_letters import dead_letter_messages
from clickloom_workers.kafka.marks import Partition, Watermark
from clickloom_workers.kafka.outgoing import deliver
from clickloom_workers.kafka.reader import TopicReader
from clickloom_workers.kafka.topics import TopicWatch
from clickloom_workers.reading.layouts import layout_of
from clickloom_workers.reading.top_position import TopPosition

SOURCE = "kafka"
_NEW_IMPRESSIONS = 1000  # a state with fewer is still being set up


class Position(NamedTuple):
    """Where reading resumes. Stored as {topic: {"id": ..., "offsets": {partition: offset}}}."""

    topic_ids: dict[str, str]
    offsets: dict[Partition, int]

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        offsets = {
            (topic, int(partition)): offset
            for topic, each in stored.items()
            for partition, offset in each["offsets"].items()
        }
        return cls({topic: each["id"] for topic, each in stored.items()}, offsets)

    def updated(self, newer: "Position") -> "Position":
        """Offsets in a topic that has been recreated since are dropped."""
        ids = self.topic_ids | newer.topic_ids
        kept = {at: o for at, o in self.offsets.items() if ids[at[0]] == self.topic_ids[at[0]]}
        return Position(ids, kept | newer.offsets)

    def stored(self) -> dict[str, Any]:
        return {
            topic: {
                "id": topic_id,
                "offsets": {str(at[1]): o for at, o in self.offsets.items() if at[0] == topic},
            }
            for topic, topic_id in self.topic_ids.items()
        }


class KafkaSource:
    def __init__(
        self, settings: Settings, manifest: Manifest, format: str | None, reset_offsets: bool
    ) -> None:
        self._kafka = kafka = settings.kafka
        self._letters = (
            open_producer(kafka, {"message.timeout.ms": 0}) if kafka.dead_letter_topic else None
        )
        self._stored = manifest.sources.get(SOURCE, {})
        self._start = Position.of({} if reset_offsets else self._stored)
        self._topics = TopicWatch(open_admin(kafka), kafka.topics, self._start.topic_ids)
        self._consumer = open_consumer(kafka, kafka.group_id)
        self._reader = TopicReader(self._consumer, settings, format)
        self._top, self._counted = (
            TopPosition(settings, layout_of(settings, format)),
            manifest.tallies.impressions,
        )
        self._watermark = Watermark(settings.join.lateness.us, manifest.newest_us, time.time())

    def batches(self, stop: Event, until_caught_up: bool) -> Iterator[Batch]:
        """A batch every fraction of a second, empty if nothing came."""
        is_level = False
        while not stop.is_set():
            self._take_up_partitions()
            self._reader.fetch()
            batch, marks = self._reader.release(), list(self._reader.marks.values())
            self._check_positions(batch)
            stored = self._start.updated(Position(self._topics.ids, self._reader.offsets)).stored()
            if stored != self._stored:
                batch, self._stored = replace(batch, progress={SOURCE: stored}), stored
            if self._letters is not None:  # before the commit, so after a crash they may repeat
                deliver(self._letters, dead_letter_messages(self._kafka, batch.rejects), stop)
            if self._topics.found_all:
                batch = replace(batch, watermark_us=self._watermark.time_us(marks, time.time()))
            unread = self._reader.lag + sum(mark.held for mark in marks)
            was_level, is_level = is_level, unread <= len(batch.events)
            yield replace(batch, is_live=was_level and is_level)  # so not a backlog's last batch
            finished = self._topics.found_all and not any(m.behind or m.held for m in marks)
            if until_caught_up and finished:
                return

    def report(self, manifest: Manifest) -> None:
        """Tell the group our committed offsets, for lag monitors. Nothing depends on them."""
        offsets = Position.of(manifest.sources.get(SOURCE, {})).offsets
        with suppress(KafkaException):
            listed = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
            self._consumer.commit(offsets=listed, asynchronous=True)

    def close(self) -> None:
        close_soon(self._consumer)

    def _check_positions(self, batch: Batch) -> None:
        """A wrong position cannot be mended by a replay, which would be dropped as a duplicate."""
        if self._counted < _NEW_IMPRESSIONS:
            self._counted += int((batch.events["position"].to_numpy() > 0).sum())
            self._top.note(batch.events, batch.rejects)
            topic = f"Topic {self._kafka.impressions_topic}"
            if doubt := self._top.doubt_about_one(topic) or self._top.doubt_about_zero(topic):
                raise ClickloomError(f"{doubt} If some were counted wrongly, remove the state too.")

    def _take_up_partitions(self) -> None:
        self._topics.refresh()
        for partition in self._topics.partitions - set(self._reader.marks):
            offset = self._start.offsets.get(partition, OFFSET_BEGINNING)
            self._reader.start(partition, offset)
            self._consumer.incremental_assign([TopicPartition(*partition, offset)])
