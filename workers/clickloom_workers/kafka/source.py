"""Batches from every partition of the input topics. The offsets are kept in our own commit."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from threading import Event
from typing import Any

import numpy as np
import polars as pl
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient

from clickloom_featurestore.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events import Batch, Kind, event_schema
from clickloom_workers.kafka.client import client_config
from clickloom_workers.kafka.watermark import Watermark
from clickloom_workers.reading.messages import MessageDecoder

SOURCE = "kafka"  # in the manifest: {topic: {"id": ..., "offsets": {partition: next offset}}}
_BATCH_MESSAGES = 32_768
_BATCH_BYTES = 32 << 20
_POLL_MESSAGES = 2048
_BATCH_SECONDS = 0.2
_METADATA_SECONDS = 5.0
_TUNING = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100}
_REQUIRED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}
_log = logging.getLogger(__name__)


def _offsets(saved: dict[str, Any]) -> dict[tuple[str, int], int]:
    return {
        (topic, int(partition)): offset
        for topic, each in saved.items()
        for partition, offset in each["offsets"].items()
    }


class KafkaSource:
    def __init__(
        self, settings: Settings, saved: dict[str, Any], newest_us: int, format: str | None = None
    ) -> None:
        """`saved` is the progress of the last committed batch."""
        kafka = settings.kafka
        config = client_config(kafka, {})
        try:
            self._admin = AdminClient(config)
            self._consumer = Consumer({"group.id": kafka.group_id} | _TUNING | config | _REQUIRED)
        except KafkaException as error:
            raise ClickloomError(f"kafka.client was refused: {error.args[0].str()}") from error
        self._kinds: dict[str, Kind | None] = {
            kafka.impressions_topic: Kind.IMPRESSION,
            kafka.clicks_topic: Kind.CLICK
            if kafka.clicks_topic != kafka.impressions_topic
            else None,
        }
        self._topic_ids = {topic: each["id"] for topic, each in saved.items()}
        self._offsets = _offsets(saved)
        self._assigned: set[tuple[str, int]] = set()
        self._absent = set(self._kinds)
        self._decoder = MessageDecoder(settings, format)
        self._nothing = pl.DataFrame(schema=event_schema(settings.attributes))
        self._watermark = Watermark(settings.join.lateness.us, newest_us, time.monotonic())
        self._describing: dict[str, Any] = {}
        self._described_s = -_METADATA_SECONDS

    def batches(self, stop: Event, until_caught_up: bool = False) -> Iterator[Batch]:
        """A batch every fraction of a second, empty if nothing came."""
        while not stop.is_set():
            self._follow_topics()
            yield self._batch(self._poll())
            if until_caught_up and self._watermark.is_caught_up and not self._absent:
                return

    def report(self, saved: dict[str, Any]) -> None:
        """Tell the group our committed offsets, for lag monitors. Nothing depends on them."""
        offsets = [TopicPartition(*where, offset) for where, offset in _offsets(saved).items()]
        with suppress(KafkaException):
            self._consumer.commit(offsets=offsets, asynchronous=True)

    def close(self) -> None:
        self._consumer.close()

    def _follow_topics(self) -> None:
        """Take up new partitions, without ever waiting for the brokers."""
        self._admin.poll(0)
        for topic, answer in list(self._describing.items()):
            if answer.done():
                del self._describing[topic]
                try:
                    self._assign(answer.result())
                except KafkaException as error:
                    _log.warning("Waiting for topic %s: %s", topic, error.args[0].str())
        if not self._describing and time.monotonic() > self._described_s + _METADATA_SECONDS:
            self._described_s = time.monotonic()
            topics = TopicCollection(list(self._kinds))
            self._describing = self._admin.describe_topics(
                topics, request_timeout=_METADATA_SECONDS
            )

    def _assign(self, description: Any) -> None:
        topic, topic_id = description.name, str(description.topic_id)
        if self._topic_ids.setdefault(topic, topic_id) != topic_id:
            raise ClickloomError(
                f"Topic {topic} is not the one that this state was read from: it was recreated, or "
                "this is another cluster. To read it from its start, run `clickloom worker "
                "--reset-offsets`; impressions already counted are dropped as duplicates."
            )
        self._absent.discard(topic)
        added = {(topic, each.id) for each in description.partitions} - self._assigned
        for partition in added:
            self._watermark.fell_behind(partition)
            offset = self._offsets.get(partition, OFFSET_BEGINNING)
            self._consumer.incremental_assign([TopicPartition(*partition, offset)])
        self._assigned |= added

    def _poll(self) -> list[Message]:
        messages: list[Message] = []
        deadline, size = time.monotonic() + _BATCH_SECONDS, 0
        while len(messages) < _BATCH_MESSAGES and size < _BATCH_BYTES:
            # Past the deadline, take only what has been fetched already.
            polled = self._consumer.consume(_POLL_MESSAGES, max(deadline - time.monotonic(), 0))
            messages += polled
            size += sum(map(len, polled))
            if len(polled) < _POLL_MESSAGES:
                break
        return messages

    def _batch(self, messages: list[Message]) -> Batch:
        errors = list(map(Message.error, messages))
        notices = [each for each, error in zip(messages, errors, strict=True) if error is not None]
        by_topic: dict[str, list[Message]] = {topic: [] for topic in self._kinds}
        for message, error in zip(messages, errors, strict=True):
            if error is None:
                by_topic[message.topic()].append(message)  # type: ignore[index]
        parts = [self._decode(topic, each) for topic, each in by_topic.items() if each]
        for notice in notices:
            self._heed(notice)
        watermark_us = 0 if self._absent else self._watermark.time_us(time.monotonic())
        if not parts:
            return Batch(self._nothing, watermark_us=watermark_us)
        return Batch(
            pl.concat(part.events.select(self._nothing.columns) for part in parts),
            pl.concat(part.rejects for part in parts),
            sum(part.ignored for part in parts),
            {SOURCE: self._progress()},
            watermark_us,
        )

    def _decode(self, topic: str, messages: list[Message]) -> Batch:
        def place(index: int) -> str:
            message = messages[index]
            return f"topic {topic} partition {message.partition()} offset {message.offset()}"

        batch = self._decoder.decode(list(map(Message.value, messages)), place, self._kinds[topic])
        partitions = np.fromiter(map(Message.partition, messages), np.int64, len(messages))
        last, newest_us = np.full((2, partitions.max() + 1), -1)
        last[partitions] = np.arange(len(messages))
        of_events = partitions[batch.events["record"].to_numpy()]
        np.maximum.at(newest_us, of_events, batch.events["time_us"].to_numpy())
        for number in np.flatnonzero(last >= 0).tolist():
            self._offsets[topic, number] = messages[last[number]].offset() + 1
            self._watermark.fell_behind((topic, number))
            self._watermark.saw((topic, number), int(newest_us[number]), time.monotonic())
        return batch

    def _heed(self, notice: Any) -> None:
        error, partition = notice.error(), (notice.topic(), notice.partition())
        if error.code() == KafkaError._PARTITION_EOF:
            if notice.offset() >= self._offsets.get(partition, 0):  # else more came after it
                self._watermark.caught_up(partition)
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            raise ClickloomError(
                f"Topic {partition[0]} partition {partition[1]} no longer holds offset "
                f"{self._offsets.get(partition)}, so events were deleted before they were read. "
                "To carry on without them, run `clickloom worker --reset-offsets`."
            )
        elif error.fatal() or error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise ClickloomError(f"Kafka stopped the worker: {error.str()}")
        else:
            _log.warning("Kafka: %s", error.str())

    def _progress(self) -> dict[str, Any]:
        progress = {topic: {"id": known, "offsets": {}} for topic, known in self._topic_ids.items()}
        for (topic, partition), offset in self._offsets.items():
            progress[topic]["offsets"][str(partition)] = offset
        return progress
