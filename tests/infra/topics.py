"""Reading and writing topics from a test."""

import uuid

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition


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


def produce_lines(broker, messages, extra=None):
    """Send (topic, value) pairs, spread over the partitions."""
    settings = {"bootstrap.servers": broker.bootstrap_servers, "enable.idempotence": True}
    producer = Producer(settings | {"queue.buffering.max.messages": 0} | (extra or {}))
    for number, (topic, value) in enumerate(messages):
        producer.produce(topic, value, str(number))
    assert producer.flush(60) == 0


def kafka_settings(broker, impressions_topic, clicks_topic):
    return {
        "kafka.bootstrap_servers": broker.bootstrap_servers,
        "kafka.impressions_topic": impressions_topic,
        "kafka.clicks_topic": clicks_topic,
    }
