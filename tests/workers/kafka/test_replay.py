import random
from threading import Event

import pytest
from confluent_kafka import admin as kafka_admin

from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.dead_letters import replay_dead_letters
from clickloom_workers.jobs.worker import run_worker
from tests.conftest import wait_until
from tests.infra.topics import produce_lines, read_topic
from tests.workers.kafka.streams import Stream


def reject_all(stream):
    return run_worker(stream.project, Event(), until_caught_up=True).rejected


def alter(stream, name, value):
    admin = kafka_admin.AdminClient({"bootstrap.servers": stream.broker.bootstrap_servers})
    change = kafka_admin.ConfigEntry(
        name, value, incremental_operation=kafka_admin.AlterConfigOpType.SET
    )
    topic = kafka_admin.ConfigResource("topic", stream.topic, incremental_configs=[change])
    admin.incremental_alter_configs([topic])[topic].result()
    wait_until(lambda: admin.describe_configs([topic])[topic].result()[name].value == value)


def test_letter_goes_back_with_its_key(stream):
    alter(stream, "cleanup.policy", "compact")
    stream.send([b"bad"], key=b"\xffkey")
    stream.read_until(lambda event_counts: event_counts.rejected)
    assert replay_dead_letters(stream.project) == 1
    assert [(each.key(), each.value()) for each in stream.messages(2)] == [(b"\xffkey", b"bad")] * 2


def test_letter_with_no_key_is_given_one_for_a_compacted_topic(broker, tmp_path):
    stream = Stream(broker, tmp_path)
    stream.send([b"one", b"two"])
    reject_all(stream)
    alter(stream, "cleanup.policy", "compact")
    assert replay_dead_letters(stream.project) == 2
    assert read_topic(broker, stream.topic) == [b"one", b"two"] * 2


def test_letter_too_large_for_its_topic_is_passed_over_and_named(broker, tmp_path, caplog):
    stream = Stream(broker, tmp_path, max_message_bytes=4 << 20)
    values = [random.Random(size).randbytes(size) for size in (9, 3 << 20, 1500 << 10, 8)]
    stream.send(values)
    assert reject_all(stream) == 4
    alter(stream, "max.message.bytes", str(2 << 20))
    assert [replay_dead_letters(stream.project) for _ in range(2)] == [3, 0]
    assert sorted(read_topic(broker, stream.topic)[4:]) == sorted(values[:1] + values[2:])
    assert f"topic {stream.topic} partition 0 offset 1 " in caplog.text


def test_after_a_failure_only_what_was_not_sent_is_sent(broker, tmp_path):
    stream, clicks = Stream(broker, tmp_path), broker.create_topic(1)
    missing = {"allow.auto.create.topics": False, "topic.metadata.propagation.max.ms": 500}
    stream.set({f"kafka.client.{name}": value for name, value in missing.items()})
    stream.set({"kafka.clicks_topic": clicks})
    produce_lines(broker, [(stream.topic, b"shown"), (clicks, b"clicked")])
    assert reject_all(stream) == 2
    admin = kafka_admin.AdminClient({"bootstrap.servers": broker.bootstrap_servers})
    admin.delete_topics([clicks])[clicks].result()
    wait_until(lambda: clicks not in admin.list_topics().topics)
    for _ in range(2):
        with pytest.raises(ClickloomError, match=clicks):
            replay_dead_letters(stream.project)
    admin.create_topics([kafka_admin.NewTopic(clicks, 1)])[clicks].result()
    wait_until(lambda: clicks in admin.list_topics().topics)
    assert [replay_dead_letters(stream.project) for _ in range(2)] == [1, 0]
    assert read_topic(broker, stream.topic) == [b"shown"] * 2
    assert read_topic(broker, clicks) == [b"clicked"]


def test_damaged_record_of_the_last_replay_is_an_error_and_sends_nothing(broker, tmp_path):
    stream = Stream(broker, tmp_path)
    stream.send([b"bad"])
    reject_all(stream)
    replay_dead_letters(stream.project)
    path = stream.project.state / "replayed.json"
    path.write_bytes(path.read_bytes()[:9])
    with pytest.raises(ClickloomError, match=r"replayed\.json is damaged.*clickloom rebuild"):
        replay_dead_letters(stream.project)
    assert len(read_topic(broker, stream.topic)) == 2
