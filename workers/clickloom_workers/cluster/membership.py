"""Consumer group membership, on a consumer that reads nothing, so no rebalance splits a batch."""

from typing import Any

from confluent_kafka import OFFSET_END, Consumer, KafkaError, TopicPartition

from clickloom_featurestore.settings.settings import Settings
from clickloom_workers.kafka.client import close_soon, open_consumer, raise_if_final
from clickloom_workers.kafka.watermark import Partition


class Membership:
    """`proof` is the group's metadata. A transaction that carries it fails after a rebalance."""

    def __init__(self, settings: Settings, group: str, topics: set[str]) -> None:
        timeout_ms = settings.cluster.timeout.us // 1000
        required = {
            "session.timeout.ms": timeout_ms,
            "heartbeat.interval.ms": min(timeout_ms // 4, 1000),
            "topic.metadata.refresh.interval.ms": 5000,
            # Eager: every rebalance ends in `_assigned`, so `proof` is of the current generation.
            "group.protocol": "classic",
            "partition.assignment.strategy": "roundrobin",
        }
        self.partitions: set[Partition] = set()
        self.proof: Any = None
        self._changed = False
        self._consumer = open_consumer(settings.kafka, group, required)
        self._consumer.subscribe(sorted(topics), self._assigned, self._revoked, self._revoked)

    def changed(self) -> bool:
        """Whether there has been a rebalance since the last call. Call it often."""
        while (message := self._consumer.poll(0)) is not None:
            if (error := message.error()) and error.code() != KafkaError._PARTITION_EOF:
                raise_if_final(error)
        changed, self._changed = self._changed, False
        return changed

    def close(self) -> None:
        close_soon(self._consumer)

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign([TopicPartition(p.topic, p.partition, OFFSET_END) for p in partitions])
        consumer.pause(partitions)
        self.partitions = {(each.topic, each.partition) for each in partitions}
        self.proof, self._changed = consumer.consumer_group_metadata(), True

    def _revoked(self, *_: object) -> None:
        self.partitions, self._changed = set(), True
