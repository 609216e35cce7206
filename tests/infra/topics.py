"""Reading a topic from a test."""

import uuid

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition


def read_topic(broker, topic, isolation="read_committed"):
    """Every value in the topic now, each partition's in order."""
    settings = {
        "bootstrap.servers": broker.bootstrap_servers,
        "group.id": uuid.uuid4().hex,
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "fetch.wait.max.ms": 20,
        "isolation.level": isolation,
    }
    values = []
    with Consumer(settings) as consumer:
        unread = set(consumer.list_topics(topic, timeout=30).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in unread])
        while unread:
            message = consumer.poll(60)
            assert message is not None, f"partitions {unread} of {topic} did not end"
            if message.error() is None:
                values.append(message.value())
            else:
                assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
                unread.discard(message.partition())
    return values
