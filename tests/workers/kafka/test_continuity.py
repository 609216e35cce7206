"""The test broker gives topic ids, so here they are hidden from the worker."""

import time
from threading import Event

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.worker import run_worker
from clickloom_workers.kafka.source import KafkaSource
from clickloom_workers.kafka.topics import TopicWatch
from tests.conftest import wait_until
from tests.workers.kafka.streams import Stream, shown


@pytest.fixture(autouse=True)
def no_topic_ids(monkeypatch):
    require = TopicWatch.require_id
    monkeypatch.setattr(TopicWatch, "require_id", lambda self, name, _: require(self, name, "A"))


@pytest.fixture
def admin(broker):
    return AdminClient({"bootstrap.servers": broker.bootstrap_servers})


def recreate(admin, stream, records):
    """The join group keeps its offsets, as after a truncation. Kafka deletes them with a topic."""
    client = {"bootstrap.servers": stream.broker.bootstrap_servers}
    with Consumer(client | {"group.id": f"{stream.topic}.join"}) as group:
        (kept,) = group.committed([TopicPartition(stream.topic, 0)], 30)
        admin.delete_topics([stream.topic])[stream.topic].result()
        new = NewTopic(stream.topic, 1)
        wait_until(lambda: not admin.create_topics([new])[stream.topic].exception())
        wait_until(lambda: group.committed([TopicPartition(stream.topic, 0)], 30)[0].offset < 0)
        stream.send(records)
        if kept.offset >= 0:
            group.commit(offsets=[kept], asynchronous=False)


@pytest.mark.parametrize("kept", [0, 3], ids=["recreated", "truncated"])
def test_topic_that_was_filled_again_stops_the_worker_until_a_reset(stream, admin, kept):
    stream.send(map(shown, range(3)), timestamp=(stamp_ms := time.time_ns() // 10**6))
    stream.read_until(lambda event_counts: event_counts.impressions == 3)
    stream.send(map(shown, range(3, 6)))
    stream.read_until(lambda event_counts: event_counts.impressions == 6)
    recreate(admin, stream, [])
    stream.send(map(shown, range(kept)), timestamp=stamp_ms)
    stream.send(map(shown, range(6, 20)))
    for _ in range(2):
        with pytest.raises(ClickloomError, match=r"recreated or truncated.*--reset-offsets"):
            stream.read_until(lambda event_counts: event_counts.impressions > 6)
    stream.read_until(lambda event_counts: event_counts.impressions == 20, reset_offsets=True)


def test_topic_recreated_under_a_running_worker_stops_it(broker, admin, tmp_path):
    stream = Stream(broker, tmp_path)
    stream.send(map(shown, range(5)))
    source = KafkaSource(stream.project.settings, stream.project.manifest(), None, False)
    batches = source.batches(Event(), False)
    wait_until(lambda: len(next(batches).events))
    source._consumer.pause(own := [TopicPartition(stream.topic, 0)])  # as if it were cut off
    recreate(admin, stream, map(shown, range(5, 20)))
    source._consumer.resume(own)
    with pytest.raises(ClickloomError, match="recreated or truncated"):
        wait_until(lambda: next(batches) is None, 40)
    source.close()


def test_messages_that_retention_removed_after_they_were_read_raise_no_alarm(
    broker, admin, tmp_path
):
    stream = Stream(broker, tmp_path)
    stream.send(map(shown, range(5)))
    run_worker(stream.project, Event(), until_caught_up=True)
    stream.send(map(shown, range(5, 9)))
    for deletion in admin.delete_records([TopicPartition(stream.topic, 0, 5)]).values():
        deletion.result()
    assert run_worker(stream.project, Event(), until_caught_up=True).impressions == 4
