"""Whether each partition still holds the messages that were read from it.

Offsets alone do not show that a topic was recreated or truncated and then filled again, and some
brokers give no topic id. So a message that was read is fetched again now and then, and compared.
"""

import time
from typing import NamedTuple

import xxhash
from confluent_kafka import KafkaError, Message, TopicPartition

from clickloom_featurestore.settings.settings import KafkaSettings
from clickloom_models.errors import ClickloomError
from clickloom_workers.kafka.client import close_soon, open_consumer, partition_of
from clickloom_workers.kafka.topics import RESET
from clickloom_workers.kafka.watermark import Partition

EVERY_S = 10.0
_FIRST_CHECK_S = 10.0  # the most that reading waits for it, as a partition may be offline
_ONE_FETCH = {"queued.min.messages": 1, "max.partition.fetch.bytes": 1024, "fetch.wait.max.ms": 10}


class Fingerprint(NamedTuple):
    offset: int
    digest: int

    @classmethod
    def of(cls, message: Message) -> Fingerprint:
        seed = message.timestamp()[1] & 0xFFFF_FFFF
        return cls(message.offset() or 0, xxhash.xxh32_intdigest(message.value() or b"", seed))


class Fingerprints(NamedTuple):
    """`anchor` is the message to check. Only a passed check advances it, so a failure recurs."""

    anchor: Fingerprint
    newest: Fingerprint


class Continuity:
    def __init__(self, settings: KafkaSettings) -> None:
        self.fingerprints: dict[Partition, Fingerprints] = {}
        self._consumer = open_consumer(settings, settings.group_id, _ONE_FETCH)
        self._asked: dict[Partition, Fingerprints] = {}
        self._unchecked: dict[Partition, Fingerprint] = {}  # the newest of an earlier run
        self._asked_s = self._started_s = time.monotonic()

    @property
    def is_starting(self) -> bool:
        return bool(self._unchecked) and time.monotonic() < self._started_s + _FIRST_CHECK_S

    def start(self, partition: Partition, stored: Fingerprints) -> None:
        self.fingerprints[partition], self._unchecked[partition] = stored, stored.newest
        self._started_s = time.monotonic()
        self._ask(partition)

    def drop(self, partition: Partition) -> None:
        if self._asked.pop(partition, None):
            self._consumer.incremental_unassign([TopicPartition(*partition)])
        self.fingerprints.pop(partition, None)
        self._unchecked.pop(partition, None)

    def record(self, partition: Partition, message: Message) -> None:
        newest, known = Fingerprint.of(message), self.fingerprints.get(partition)
        self.fingerprints[partition] = Fingerprints(known.anchor if known else newest, newest)

    def check(self) -> None:
        """Call it often. It waits, for a moment, only while `is_starting`."""
        while (answer := self._consumer.poll(0.1 * self.is_starting)) is not None:
            if (partition := partition_of(answer)) in self._asked:
                self._take(partition, answer)
        if time.monotonic() > self._asked_s + EVERY_S:
            self._asked_s = time.monotonic()
            for partition in self.fingerprints.keys() - self._asked.keys():
                self._ask(partition)

    def close(self) -> None:
        close_soon(self._consumer)

    def _ask(self, partition: Partition) -> None:
        asked = self._asked[partition] = self.fingerprints[partition]
        self._consumer.incremental_assign([TopicPartition(*partition, asked.anchor.offset)])

    def _take(self, partition: Partition, answer: Message) -> None:
        anchor, following = self._asked[partition]
        error = answer.error()
        if error and error.code() not in (KafkaError._PARTITION_EOF, KafkaError._AUTO_OFFSET_RESET):
            return  # librdkafka tries again
        # Retention or compaction may have removed the message; then a later offset answers, or
        # none. An offset that is out of range for the reader too stops it there.
        if error is None or error.code() == KafkaError._PARTITION_EOF:
            is_gone = (answer.offset() or 0) > anchor.offset
            if not is_gone and (error or Fingerprint.of(answer) != anchor):
                raise ClickloomError(
                    f"Topic {partition[0]} partition {partition[1]} no longer has the message that "
                    f"was read at offset {anchor.offset}: it was recreated or truncated. {RESET}"
                )
        del self._asked[partition]
        self._consumer.incremental_unassign([TopicPartition(*partition)])
        self.fingerprints[partition] = self.fingerprints[partition]._replace(anchor=following)
        if self._unchecked.get(partition, anchor) == anchor:
            self._unchecked.pop(partition, None)
        else:
            self._ask(partition)
