import socket

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, ConfigResource

from clickloom_models.errors import ClickloomError
from infra.broker import QUICK_RESTART, local_broker, running_broker
from tests.infra.broker_fixture import or_skip
from tests.infra.topics import read_topic


def produce(broker, topic, values):
    producer = Producer({"bootstrap.servers": broker.bootstrap_servers})
    for value in values:
        producer.produce(topic, value, key=value)
    assert producer.flush(30) == 0


def topic_setting(broker, topic, name):
    admin = AdminClient({"bootstrap.servers": broker.bootstrap_servers})
    (reply,) = admin.describe_configs([ConfigResource("topic", topic)]).values()
    return reply.result()[name].value


def test_produced_records_are_consumed(broker):
    topic = broker.create_topic(3, retention_ms=3_600_000)
    values = [b"%03d" % n for n in range(100)]
    produce(broker, topic, values)
    assert sorted(read_topic(broker, topic)) == values
    assert topic_setting(broker, topic, "retention.ms") == "3600000"


def test_aborted_transaction_is_written_but_hidden(broker):
    topic = broker.create_topic(1)
    producer = Producer({"bootstrap.servers": broker.bootstrap_servers, "transactional.id": topic})
    producer.init_transactions(60)
    for value, end in [
        (b"first", producer.commit_transaction),
        (b"aborted", producer.abort_transaction),
        (b"last", producer.commit_transaction),
    ]:
        producer.begin_transaction()
        producer.produce(topic, value)
        producer.flush(30)
        end(30)
    # A commit returns before its marker is written. A new producer's start waits for that.
    Producer(
        {"bootstrap.servers": broker.bootstrap_servers, "transactional.id": topic}
    ).init_transactions(60)
    assert read_topic(broker, topic, "read_uncommitted") == [b"first", b"aborted", b"last"]
    assert read_topic(broker, topic) == [b"first", b"last"]


def test_killed_broker_restarts_with_its_records_and_properties():
    with or_skip(local_broker(QUICK_RESTART | {"message.max.bytes": 54321})) as broker:
        topic = broker.create_topic(1)
        produce(broker, topic, [b"before"])
        broker.kill()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(broker.bootstrap_servers.split(":"))
        broker.start()
        produce(broker, topic, [b"after"])
        assert read_topic(broker, topic) == [b"before", b"after"]
        assert topic_setting(broker, topic, "max.message.bytes") == "54321"


def test_port_in_use_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ClickloomError, match="another --port"),
        or_skip(local_broker(port=taken.getsockname()[1])),
    ):
        pass


def test_broker_named_in_the_environment_is_used(broker, monkeypatch):
    monkeypatch.setenv("CLICKLOOM_TEST_KAFKA", broker.bootstrap_servers)
    with running_broker() as named:
        assert named.bootstrap_servers == broker.bootstrap_servers


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_without_java_or_docker_tests_skip_but_fail_in_ci(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.delenv("CLICKLOOM_TEST_KAFKA", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CI", ci)
    either = (pytest.skip.Exception, pytest.fail.Exception)
    with pytest.raises(either, match="without java") as raised, or_skip(running_broker()):
        pass
    assert raised.type is outcome.Exception
