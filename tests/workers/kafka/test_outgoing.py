import pytest

from clickloom_featurestore.settings.settings import KafkaSettings
from clickloom_models.errors import ClickloomError
from clickloom_workers.kafka.client import open_producer
from clickloom_workers.kafka.outgoing import Outgoing, deliver
from tests.infra.topics import read_topic


def test_message_too_large_to_send_is_a_clear_error_and_the_others_go(broker):
    topic = broker.create_topic(1)
    producer = open_producer(KafkaSettings(bootstrap_servers=broker.bootstrap_servers))
    with pytest.raises(ClickloomError, match="too large"):
        deliver(producer, [Outgoing(topic, value) for value in (bytes(2 << 20), b"small")])
    assert read_topic(broker, topic) == [b"small"]
