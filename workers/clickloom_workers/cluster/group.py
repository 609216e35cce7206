"""The join group's offsets, and the partition progress that is committed with them as metadata.

Each member reads the others' progress from there. So they advance together in event time, and each
can tell the replicas the watermark of the whole input.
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
from clickloom_workers.kafka.watermark import Partition, PartitionProgress

HEARTBEAT_S = 1.0
FRESH_S = 2.5


class OffsetMetadata(msgspec.Struct, array_like=True):  # stored as a JSON array, so keep the order
    token: str  # the cluster's
    topic_id: str
    progress: PartitionProgress
    serial: float  # differs at each commit, so that others can tell that the member is alive
    read: Fingerprints | None = None

    @classmethod
    def of(cls, committed: TopicPartition) -> OffsetMetadata | None:
        return msgspec.json.decode(committed.metadata, type=cls) if committed.metadata else None

    def text(self) -> str:
        return msgspec.json.encode(self).decode()


class Peers:
    """Asks through a consumer: librdkafka's admin call for this can crash when a broker dies."""

    def __init__(self, settings: Settings, group: str, token: str) -> None:
        self._consumer = open_consumer(settings.kafka, group, UNCOMMITTED)  # so it never waits
        self._token = token
        self._metadata: dict[Partition, OffsetMetadata] = {}
        self._changed_s: dict[Partition, float] = {}

    def progress(self, partitions: set[Partition]) -> dict[Partition, PartitionProgress]:
        """As last seen. A partition whose member has gone quiet counts as behind."""
        self._consumer.poll(0)
        if partitions:
            with suppress(KafkaException):
                wanted = [TopicPartition(*partition) for partition in partitions]
                self._take(self._consumer.committed(wanted, timeout=0.5))
        return {partition: self._progress_of(partition) for partition in partitions}

    def close(self) -> None:
        close_soon(self._consumer)

    def _take(self, committed: list[TopicPartition]) -> None:
        for each in committed:
            partition = each.topic, each.partition
            if (metadata := OffsetMetadata.of(each)) and metadata.token == self._token:
                if self._metadata.get(partition, metadata) != metadata:
                    self._changed_s[partition] = time.monotonic()
                self._metadata[partition] = metadata

    def _progress_of(self, partition: Partition) -> PartitionProgress:
        known = self._metadata.get(partition)
        progress = known.progress if known else PartitionProgress()
        fresh = time.monotonic() < self._changed_s.get(partition, -FRESH_S) + FRESH_S
        return progress if fresh else msgspec.structs.replace(progress, behind=True)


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
