"""The join group's offsets, and the notes that its members keep with them.

From the notes, members learn how far the others have come. So they advance together in event time,
and each can tell the replicas the watermark of the whole input.
"""

import time
from contextlib import suppress

import msgspec
from confluent_kafka import OFFSET_BEGINNING, KafkaException, TopicPartition

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.cluster.topics import Names
from clickloom_workers.kafka.client import close_soon, open_consumer
from clickloom_workers.kafka.continuity import Fingerprints
from clickloom_workers.kafka.offsets import UNCOMMITTED, edge_offsets
from clickloom_workers.kafka.watermark import Mark, Partition

HEARTBEAT_S = 1.0
FRESH_S = 2.5


class Note(msgspec.Struct, array_like=True):
    token: str  # the cluster's
    topic_id: str
    mark: Mark
    serial: float  # differs at each commit, so that others can tell that the member is alive
    read: Fingerprints | None = None

    @staticmethod
    def of(committed: TopicPartition) -> "Note | None":
        return msgspec.json.decode(committed.metadata, type=Note) if committed.metadata else None

    def text(self) -> str:
        return msgspec.json.encode(self).decode()


class Peers:
    """Asks through a consumer: librdkafka's admin call for this can crash when a broker dies."""

    def __init__(self, settings: Settings, group: str, token: str) -> None:
        self._consumer = open_consumer(settings.kafka, group, UNCOMMITTED)  # so it never waits
        self._token = token
        self._notes: dict[Partition, Note] = {}
        self._changed_s: dict[Partition, float] = {}

    def marks(self, partitions: set[Partition]) -> dict[Partition, Mark]:
        """As last seen. A partition whose member has gone quiet counts as behind."""
        self._consumer.poll(0)
        if partitions:
            with suppress(KafkaException):
                wanted = [TopicPartition(*partition) for partition in partitions]
                self._take(self._consumer.committed(wanted, timeout=0.5))
        return {partition: self._mark(partition) for partition in partitions}

    def close(self) -> None:
        close_soon(self._consumer)

    def _take(self, committed: list[TopicPartition]) -> None:
        for each in committed:
            partition = each.topic, each.partition
            if (note := Note.of(each)) and note.token == self._token:
                if self._notes.get(partition, note) != note:
                    self._changed_s[partition] = time.monotonic()
                self._notes[partition] = note

    def _mark(self, partition: Partition) -> Mark:
        mark = self._notes[partition].mark if partition in self._notes else Mark()
        fresh = time.monotonic() < self._changed_s.get(partition, -FRESH_S) + FRESH_S
        return mark if fresh else msgspec.structs.replace(mark, behind=True)


def reset_group(settings: Settings) -> None:
    """Make the group read the input topics from their start. No member may be running."""
    group = Names.of(settings).join_group
    consumer = open_consumer(settings.kafka, group)
    try:
        topics = consumer.list_topics(timeout=10).topics
        partitions = [
            (topic, number)
            for topic in topics.keys() & settings.kafka.topics
            for number in topics[topic].partitions
        ]
        starts = edge_offsets(consumer, partitions, OFFSET_BEGINNING, 10)
        offsets = [TopicPartition(*partition, start) for partition, start in starts.items()]
        for each in consumer.commit(offsets=offsets, asynchronous=False) if offsets else ():
            if each.error:
                raise KafkaException(each.error)
    except KafkaException as error:
        raise ClickloomError(
            f"Cannot reset group {group}: {error.args[0].str()}. Stop the other join workers first."
        ) from error
    finally:
        close_soon(consumer)
