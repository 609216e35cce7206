"""Where partitions begin and end.

This uses a consumer. The admin client's `list_offsets` can crash the process when it times out
(librdkafka 2.16), as it may when the process has been paused.
"""

from collections.abc import Iterable

from confluent_kafka import Consumer, KafkaException, TopicPartition

from clickloom_workers.kafka.watermark import Partition

UNCOMMITTED = {"isolation.level": "read_uncommitted"}  # else an open transaction is the end


def edge_offsets(
    consumer: Consumer, partitions: Iterable[Partition], edge: int, timeout_s: float
) -> dict[Partition, int]:
    """`edge` is OFFSET_BEGINNING or OFFSET_END. Any partition's failure is raised."""
    asked = [TopicPartition(*partition, edge) for partition in partitions]
    found = consumer.offsets_for_times(asked, timeout_s) if asked else []
    for each in found:
        if each.error:
            raise KafkaException(each.error)
    return {(each.topic, each.partition): each.offset for each in found}
