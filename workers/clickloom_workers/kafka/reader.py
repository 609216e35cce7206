"""From a consumer's messages to batches, with the offset and mark of each partition."""

import gc
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl
from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from clickloom_featurestore.log.reader import END_OF_TIME_US
from clickloom_featurestore.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events import Batch, Kind, batch_limit, event_schema
from clickloom_workers.kafka.backlog import MESSAGE, Backlog
from clickloom_workers.kafka.client import poll, raise_if_final
from clickloom_workers.kafka.dead_letters import place_of
from clickloom_workers.kafka.framing import Unframed, Unframer
from clickloom_workers.kafka.marks import Mark, Partition, release_bound_us
from clickloom_workers.kafka.topics import RESET
from clickloom_workers.reading.messages import MessageDecoder

_HELD_EVENTS = 200_000  # over all partitions; one that holds more than its share is paused
_RETRY_S = 0.5
_log = logging.getLogger("kafka")


@contextmanager
def _without_collections() -> Iterator[None]:
    """The garbage collector would walk a batch's messages again and again, and free none."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class TopicReader:
    def __init__(self, consumer: Consumer, settings: Settings, format: str | None) -> None:
        kafka = settings.kafka
        self.marks: dict[Partition, Mark] = {}
        self.offsets: dict[Partition, int] = {}  # of the first message not released
        self.lag = 0  # messages that the brokers are known to have, and that are not fetched
        self._consumer, self._decoder = consumer, MessageDecoder(settings, format)
        self._merged_topic = kafka.impressions_topic  # clicks may come in any order
        self._kinds: dict[str, Kind | None] = {kafka.impressions_topic: Kind.IMPRESSION}
        self._kinds[kafka.clicks_topic] = None if kafka.clicks_topic in self._kinds else Kind.CLICK
        self._backlog = Backlog(event_schema(settings.attributes))
        self._nothing = Batch(pl.DataFrame(schema=event_schema(settings.attributes)))
        self._limit = batch_limit(settings)
        self._lanes: dict[Partition, int] = {}
        self._fetched: dict[Partition, int] = {}
        self._paused: set[Partition] = set()
        self._overflowing = False
        self._polled_s: float | None = None
        self._unframer = Unframer(settings, format)
        self._stalled: tuple[list[Message], list[Message]] | None = None  # awaiting the registry

    def start(self, partition: Partition, offset: int, released_us: int = 0) -> None:
        """Expect a partition from this offset, or from its beginning if that is negative."""
        self._lanes.setdefault(partition, len(self._lanes))
        self.marks[partition] = Mark(released_us, released_us)
        if offset >= 0:
            self.offsets[partition] = self._fetched[partition] = offset

    def drop(self, partitions: Iterable[Partition]) -> None:
        for partition in set(partitions) & set(self.marks):
            self._backlog.keep(self._backlog.messages["lane"] != self._lanes[partition])
            for known in (self.marks, self.offsets, self._fetched):
                known.pop(partition, None)
            self._set_paused(partition, False)
            for polled in self._stalled or ():
                polled[:] = (m for m in polled if (m.topic(), m.partition()) != partition)

    @_without_collections()
    def fetch(self) -> list[pl.DataFrame]:
        """Wait a moment for messages, and hold them. Returns their events, for a look ahead."""
        if self._overflowing:
            return []
        by_topic: dict[str | None, list[Message]] = {topic: [] for topic in self._kinds}
        messages, notices = self._stalled or poll(self._consumer, since_s=self._polled_s)
        self._polled_s = time.monotonic()
        for message in messages:
            by_topic[message.topic()].append(message)
        try:
            unframed = {
                topic: self._unframer.unframe(list(map(Message.value, by_topic[topic])))
                for topic in self._kinds
                if by_topic[topic]
            }
        except ConnectionError as error:
            _log.warning("Waiting for the schema registry: %s", error)
            self._stalled = messages, notices
            for topic in self._kinds:
                for number in set(map(Message.partition, by_topic[topic])):
                    self.marks[topic, number or 0].behind = True  # so that no window closes
            time.sleep(_RETRY_S)
            return []
        self._stalled = None
        events = [self._hold(topic, by_topic[topic], each) for topic, each in unframed.items()]
        for notice in notices:
            self._heed(notice)
        return events

    def release(self, bound_us: int = END_OF_TIME_US) -> Batch:
        """The events whose turn has come. `bound_us` is what other readers' partitions allow."""
        merged = (mark for (topic, _), mark in self.marks.items() if topic == self._merged_topic)
        bound_us = min(release_bound_us(merged), bound_us)
        # More of that very moment may be coming, unless there is no room left to fetch it.
        bound_us -= all(self.marks[partition].read_us > bound_us for partition in self._paused)
        batch, messages = self._nothing, self._backlog.messages
        if len(messages):
            batch, messages = self._backlog.release(bound_us, self._limit)
        held = self._backlog.messages
        self._overflowing = bool((held["turn_us"] <= bound_us).any())
        self.lag = 0
        for partition, mark in self.marks.items():
            released = messages["newest_us"][messages["lane"] == self._lanes[partition]]
            waiting = held[held["lane"] == self._lanes[partition]]
            mark.released_us = int(released.max(initial=mark.released_us))
            mark.held = int(waiting["size"].sum())
            if partition in self._fetched:
                # A partition's end is where an open transaction starts, whatever follows it.
                ends = self._consumer.get_watermark_offsets(TopicPartition(*partition), cached=True)
                mark.blocked = self._fetched[partition] < ends[1]
                self.lag += max(ends[1] - self._fetched[partition], 0)
                self.offsets[partition] = int(
                    waiting["offset"].min(initial=self._fetched[partition])
                )
            share = _HELD_EVENTS // len(self.marks) // (2 if partition in self._paused else 1)
            self._set_paused(partition, mark.held > share)
        return batch

    def _set_paused(self, partition: Partition, paused: bool) -> None:
        if paused != (partition in self._paused):
            (self._consumer.pause if paused else self._consumer.resume)(
                [TopicPartition(*partition)]
            )
            self._paused ^= {partition}

    def _hold(self, topic: str, messages: list[Message], unframed: Unframed) -> pl.DataFrame:
        def place(index: int) -> str:
            return place_of(messages[index])

        decoded = self._decoder.decode(unframed.texts, place, self._kinds[topic])
        decoded = unframed.with_originals(decoded, place)
        numbers = np.fromiter(map(Message.partition, messages), np.int64, len(messages))
        held, newest_us = np.zeros(len(messages), MESSAGE), np.zeros(len(messages), np.int64)
        held["offset"] = np.fromiter(map(Message.offset, messages), np.int64, len(messages))
        # A labelled row's click is stamped later than the row, and must not delay it.
        events = decoded.events
        newest_us[events["record"].to_numpy()[::-1]] = events["time_us"].to_numpy()[::-1]
        # A clock that runs fast must not close windows, or keep its partition waiting.
        np.minimum(newest_us, time.time_ns() // 1000, out=newest_us)
        held["size"] = np.bincount(events["record"].to_numpy(), minlength=len(held)).clip(1)
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            own, mark = np.flatnonzero(numbers == number), self.marks[topic, number]
            rising_us = np.maximum(np.maximum.accumulate(newest_us[own]), mark.read_us)
            held["lane"][own], held["newest_us"][own] = self._lanes[topic, number], rising_us
            mark.read_us, mark.behind = int(rising_us[-1]), True
            self._fetched[topic, number] = int(held["offset"][own[-1]]) + 1
        if topic == self._merged_topic:
            held["turn_us"] = held["newest_us"]
        self._backlog.hold(held, decoded)
        return events

    def _heed(self, notice: Any) -> None:
        error, partition = notice.error(), (notice.topic(), notice.partition())
        if error.code() == KafkaError._PARTITION_EOF:
            # Unless more came after it. The offset steps over a transaction's closing marker.
            if partition in self.marks and notice.offset() >= self._fetched.get(partition, 0):
                self.marks[partition].behind, self._fetched[partition] = False, notice.offset()
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            raise ClickloomError(
                f"Topic {partition[0]} partition {partition[1]} no longer holds offset "
                f"{self._fetched.get(partition)}, so events were deleted before they were read. "
                + RESET
            )
        else:
            raise_if_final(error)
