"""From a consumer's messages to batches, with the offset and progress of each partition."""

import gc
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from clickloom_featurestore.log.reader import END_OF_TIME_US
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.batch import BATCH_BYTES, Batch, Kind, batch_limit, event_schema
from clickloom_workers.events.messages import DecodedMessages, MessageDecoder
from clickloom_workers.kafka.backlog import MESSAGE, Backlog
from clickloom_workers.kafka.client import close_soon, partition_of, poll, raise_if_final
from clickloom_workers.kafka.continuity import Continuity, Fingerprints
from clickloom_workers.kafka.dead_letters import place_of
from clickloom_workers.kafka.framing import Unframer
from clickloom_workers.kafka.position_check import PositionCheck
from clickloom_workers.kafka.progress import ProgressTracker
from clickloom_workers.kafka.topics import RESET
from clickloom_workers.kafka.watermark import Partition, PartitionProgress, release_bound_us
from clickloom_workers.runtime.logs import log_event

_HELD_EVENTS = 200_000  # over all partitions; one that holds more than its share is paused
_HELD_BYTES = 4 * BATCH_BYTES
_RETRY_S = 0.5
_TELLING_MESSAGES = 1000  # by then, each mapped path should have been seen
_log = logging.getLogger("kafka")


@contextmanager
def _gc_disabled() -> Iterator[None]:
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
        self.progress: dict[Partition, PartitionProgress] = {}
        self.offsets: dict[Partition, int] = {}  # of the first message not released
        self.lag = 0  # messages that the brokers are known to have, and that are not fetched
        self._consumer, self._unframer = consumer, Unframer(settings, format)
        self._decoder = MessageDecoder(settings, format, self._unframer.parse)
        self._decoded, self._warned = 0, set[str]()
        self._merged_topic = kafka.impressions_topic  # clicks may come in any order
        self._kinds: dict[str, Kind | None] = {kafka.impressions_topic: Kind.IMPRESSION}
        self._kinds[kafka.clicks_topic] = None if kafka.clicks_topic in self._kinds else Kind.CLICK
        self._backlog = Backlog(event_schema(settings.attributes))
        self._nothing = Batch(pl.DataFrame(schema=event_schema(settings.attributes)))
        self._limit = batch_limit(settings)
        self._indexes: dict[Partition, int] = {}  # each partition's number in the backlog
        self._fetched: dict[Partition, int] = {}
        self._paused: set[Partition] = set()
        self._overflowing = False
        self._polled_s: float | None = None
        self._trackers: dict[Partition, ProgressTracker] = {}
        self._positions, self._continuity = PositionCheck(settings, format), Continuity(kafka)
        # Polled and not yet decoded, for lack of room or because the schema registry is away.
        self._undecoded: list[Message] = []
        self._notices: list[Message] = []
        self._at_once = sys.maxsize  # messages that are likely to fit one batch

    @property
    def fingerprints(self) -> dict[Partition, Fingerprints]:
        return self._continuity.fingerprints

    def start(
        self, partition: Partition, offset: int, read: Fingerprints | None, passed_us: int = 0
    ) -> None:
        """Expect a partition from this offset, or from its beginning if that is negative."""
        self._indexes.setdefault(partition, len(self._indexes))
        self.progress[partition] = PartitionProgress(passed_us, passed_us)
        self._trackers[partition] = ProgressTracker(passed_us)
        if offset >= 0:
            self.offsets[partition] = self._fetched[partition] = offset
        if read:
            self._continuity.start(partition, read)

    def drop(self, partitions: Iterable[Partition]) -> None:
        for partition in set(partitions) & set(self.progress):
            self._backlog.keep(self._backlog.messages["partition"] != self._indexes[partition])
            for known in (self.progress, self.offsets, self._fetched, self._trackers):
                known.pop(partition, None)
            self._set_paused(partition, False)
            self._continuity.drop(partition)
            for polled in (self._undecoded, self._notices):
                polled[:] = (message for message in polled if partition_of(message) != partition)

    def close(self) -> None:
        if self._decoded:
            self._warn()
        self._continuity.close()
        close_soon(self._consumer)

    @_gc_disabled()
    def fetch(self) -> list[pl.DataFrame]:
        """Wait a moment for messages, and hold them. Returns their events, not yet released."""
        self._continuity.check()
        if self._overflowing or self._continuity.is_starting:
            return []
        by_topic: dict[str | None, list[Message]] = {topic: [] for topic in self._kinds}
        for message in self._next_messages():
            by_topic[message.topic()].append(message)
        events = []
        for topic in self._kinds:
            messages, count = by_topic[topic], 0
            try:
                decoded = self._decode(topic, messages) if messages else None
            except ConnectionError as error:
                _log.warning("Waiting for the schema registry: %s", error)
                time.sleep(_RETRY_S)
            else:
                if decoded is not None:
                    self._hold(topic, messages[: (count := decoded.count)], decoded)
                    self._at_once = 2 * count if count < len(messages) else self._at_once
                    events.append(decoded.events)
            self._undecoded[:0] = messages[count:]
        unfinished = set(map(partition_of, self._undecoded))
        for partition in unfinished:
            self.progress[partition].behind = True  # so that no window closes
        notices, self._notices = self._notices, []
        for notice in notices:
            if partition_of(notice) in unfinished:
                self._notices.append(notice)
            else:
                self._handle_notice(notice)
        return events

    def release(self, bound_us: int = END_OF_TIME_US, *, stop_at_end: bool = False) -> Batch:
        """The events that no partition can still precede. `bound_us` is other readers' limit.

        With `stop_at_end`, nothing waits for messages that the brokers do not have yet.
        """
        merged = {at: each for at, each in self.progress.items() if at[0] == self._merged_topic}
        bound_us = min(release_bound_us(merged.values()), bound_us)
        # More events with that timestamp may come, so it waits, unless a paused partition needs it.
        bound_us -= all(self.progress[partition].read_us > bound_us for partition in self._paused)
        behind = {partition for partition, each in merged.items() if each.behind}
        can_read_on = bool(behind - self._paused) if behind or stop_at_end else True
        if self._positions.must_wait(can_read_on=can_read_on):
            bound_us = -1
        batch, messages = self._nothing, self._backlog.messages
        if len(messages):
            batch, messages = self._backlog.release(bound_us, self._limit)
        held = self._backlog.messages
        self._overflowing = bool((held["turn_us"] <= bound_us).any())
        self.lag = 0
        for partition, progress in self.progress.items():
            released_us = messages["progress_us"][messages["partition"] == self._indexes[partition]]
            waiting = held[held["partition"] == self._indexes[partition]]
            if len(released_us):
                progress.released_us = int(released_us[-1])
            progress.held = int(waiting["size"].sum())
            if partition in self._fetched:
                # A partition's end is where an open transaction starts, whatever follows it.
                ends = self._consumer.get_watermark_offsets(TopicPartition(*partition), cached=True)
                progress.blocked = self._fetched[partition] < ends[1]
                self.lag += max(ends[1] - self._fetched[partition], 0)
                self.offsets[partition] = int(
                    waiting["offset"].min(initial=self._fetched[partition])
                )
            fullness = max(progress.held / _HELD_EVENTS, int(waiting["bytes"].sum()) / _HELD_BYTES)
            share = 1 / len(self.progress) / (2 if partition in self._paused else 1)
            self._set_paused(partition, fullness > share)
            if partition in self._paused:  # it cannot read on, so release its first message
                progress.read_us = max(progress.read_us, int(waiting["turn_us"][0]))
        return batch

    def _next_messages(self) -> list[Message]:
        """Those left from an earlier poll go first, unless their partition is paused."""
        ready = [each for each in self._undecoded if partition_of(each) not in self._paused]
        self._undecoded = [each for each in self._undecoded if partition_of(each) in self._paused]
        if not ready:
            ready, notices = poll(self._consumer, since_s=self._polled_s)
            self._notices += notices
        self._polled_s = time.monotonic()
        taken = ready[: self._at_once]
        self._undecoded += ready[self._at_once :]
        self._at_once = min(2 * self._at_once, sys.maxsize)
        return taken

    def _set_paused(self, partition: Partition, paused: bool) -> None:
        if paused != (partition in self._paused):
            (self._consumer.pause if paused else self._consumer.resume)(
                [TopicPartition(*partition)]
            )
            self._paused ^= {partition}

    def _decode(self, topic: str, messages: list[Message]) -> DecodedMessages:
        values, kind = self._unframer.values(messages), self._kinds[topic]
        decoded = self._decoder.decode(values, lambda at: place_of(messages[at]), kind)
        self._decoded += decoded.count
        if self._decoded >= _TELLING_MESSAGES:
            self._warn()
        if len(decoded.rejects):
            keys = pl.Series([messages[at].key() for at in decoded.rejected_at], dtype=pl.Binary)
            decoded = replace(decoded, rejects=decoded.rejects.with_columns(key=keys))
        self._positions.observe(decoded)
        return decoded

    def _warn(self) -> None:
        for warning in set(self._decoder.warnings()) - self._warned:
            self._warned.add(warning)
            log_event("input_warning", warning, logging.WARNING)

    def _hold(self, topic: str, messages: list[Message], decoded: DecodedMessages) -> None:
        numbers = np.fromiter(map(Message.partition, messages), np.int64, len(messages))
        held, times_us = np.zeros(len(messages), MESSAGE), np.zeros(len(messages), np.int64)
        held["offset"] = np.fromiter(map(Message.offset, messages), np.int64, len(messages))
        # A labelled row's click is stamped later than the row, and must not delay it.
        events = decoded.events
        times_us[events["record"].to_numpy()[::-1]] = events["time_us"].to_numpy()[::-1]
        steps = {}
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            own, partition = np.flatnonzero(numbers == number), (topic, number)
            progress, tracker = self.progress[partition], self._trackers[partition]
            index, timed = self._indexes[partition], own[times_us[own] > 0]
            held["partition"][own], held["progress_us"][own] = index, tracker.settled_us
            steps[index] = tracker.advance(held["offset"][timed], times_us[timed])
            progress.read_us, progress.behind = tracker.settled_us, True
            self._fetched[partition] = int(held["offset"][own[-1]]) + 1
            self._continuity.record(partition, messages[own[-1]])
        self._backlog.hold(held, decoded)
        for index, step in steps.items():
            self._backlog.set_progress(index, *step, is_merged=topic == self._merged_topic)

    def _handle_notice(self, notice: Any) -> None:
        error, partition = notice.error(), partition_of(notice)
        if error.code() == KafkaError._PARTITION_EOF:
            # Unless more came after it. The offset steps over a transaction's closing marker.
            if partition in self.progress and notice.offset() >= self._fetched.get(partition, 0):
                self.progress[partition].behind, self._fetched[partition] = False, notice.offset()
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            raise ClickloomError(
                f"Topic {partition[0]} partition {partition[1]} no longer holds offset "
                f"{self._fetched.get(partition)}, so events were deleted before they were read, or "
                f"the topic was recreated or truncated. {RESET}"
            )
        else:
            raise_if_final(error)
