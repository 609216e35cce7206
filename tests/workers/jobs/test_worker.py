import json
import shutil
import signal
import subprocess
from contextlib import closing
from itertools import islice
from threading import Event

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from clickloom_featurestore.embedding.matrix import MatrixReader
from clickloom_workers.jobs.dead_letters import replay_dead_letters
from clickloom_workers.jobs.worker import run_worker
from clickloom_workers.kafka.source import KafkaSource
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from tests.conftest import clickloom, new_project, read_events, wait_until
from tests.infra.topics import kafka_settings, produce_lines, read_topic
from tests.reference import Reference
from tests.verify import assert_counters_match, assert_log_matches


def impressions(topic, numbers):
    fields = {"timestamp": 1772359200, "ad_id": "a", "position": 1}
    return [(topic, json.dumps(fields | {"impression_id": number})) for number in numbers]


@pytest.fixture
def admin(broker):
    return AdminClient({"bootstrap.servers": broker.bootstrap_servers})


@pytest.fixture
def one_topic(broker, make_project):
    topic = broker.create_topic(1)
    return topic, make_project(kafka_settings(broker, topic, topic))


def test_two_topics_of_unlike_partitions_give_the_reference(
    broker, make_project, market_events, start
):
    topics = {"impression": broker.create_topic(3), "click": broker.create_topic(2)}
    project = make_project(kafka_settings(broker, *topics.values()))
    untyped = ((topics[e["type"]], json.dumps(e | {"type": None})) for e in market_events)
    produce_lines(broker, untyped)
    reference, worker = Reference(market_events, project.settings), start(project.folder, "worker")
    clicks = sum("click_us" in row for row in reference.impressions)
    wait_until(lambda: project.manifest().event_counts.clicks == clicks)
    wait_until(lambda: project.manifest().event_counts.impressions == len(reference.impressions))
    wait_until(lambda: MatrixReader(project.matrix).trained_until_us > reference.newest_us - 864e8)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert_log_matches(project, reference)
    assert_counters_match(project, reference)


def test_closed_terminal_stops_the_worker_cleanly(broker, one_topic, start):
    topic, project = one_topic
    produce_lines(broker, impressions(topic, range(3)))
    worker = start(project.folder, "worker")
    wait_until(lambda: project.manifest().event_counts.impressions == 3)
    worker.send_signal(signal.SIGHUP)
    assert worker.wait(30) == 0


def test_backlog_is_not_live_until_its_end(broker, one_topic):
    topic, project = one_topic
    produce_lines(broker, impressions(topic, range(100_000)))
    with closing(KafkaSource(project.settings, project.manifest(), None, False)) as source:
        batches = source.batches(Event(), False)
        assert not next(each for each in batches if len(each.events)).is_live
        assert any(each.is_live and each.is_empty for each in islice(batches, 300))


def test_bad_messages_do_not_stop_their_batch(broker, one_topic):
    topic, project = one_topic
    bad = [(topic, value) for value in (None, b"", b'{"ad_id": "\xff"}')]
    produce_lines(broker, impressions(topic, [1]) + bad + impressions(topic, [2]))
    added = json.loads(clickloom(project.folder, "worker", "--until-caught-up", "--json").stdout)
    assert (added["impressions"], added["rejected"] + added["ignored"]) == (2, 3)
    assert f"topic {topic} partition 0 offset 3" in clickloom(project.folder, "dead-letters").stdout


def test_no_window_closes_while_a_transaction_hides_clicks(broker, make_project):
    shown, clicked = broker.create_topic(1), broker.create_topic(1)
    project = make_project(kafka_settings(broker, shown, clicked))
    client = {"bootstrap.servers": broker.bootstrap_servers, "transactional.id": clicked}
    producer = Producer(client)
    producer.init_transactions(120)
    producer.begin_transaction()
    producer.produce(clicked, json.dumps({"impression_id": 1, "timestamp": 1772359201}))
    producer.flush()
    produce_lines(broker, impressions(shown, [1]))
    with closing(KafkaSource(project.settings, project.manifest(), None, False)) as source:
        assert max(batch.watermark_us for batch in source.batches(Event(), True)) <= 0
        producer.commit_transaction(60)
        batches = source.batches(Event(), False)
        wait_until(lambda: next(batches).watermark_us > 1772359000e6)


def test_partition_added_while_running_is_read(broker, admin, one_topic, start):
    topic, project = one_topic
    start(project.folder, "worker")
    produce_lines(broker, impressions(topic, [0]))
    wait_until(lambda: project.manifest().event_counts.impressions == 1)
    admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
    wait_until(lambda: len(admin.list_topics(topic).topics[topic].partitions) == 3)
    produce_lines(broker, impressions(topic, range(1, 50)))
    wait_until(lambda: project.manifest().event_counts.impressions == 50)


def test_deleted_offsets_stop_the_worker_until_they_are_reset(broker, admin, one_topic):
    topic, project = one_topic
    produce_lines(broker, impressions(topic, range(5)))
    clickloom(project.folder, "worker", "--until-caught-up")
    produce_lines(broker, impressions(topic, range(5, 20)))
    for deletion in admin.delete_records([TopicPartition(topic, 0, 10)]).values():
        deletion.result()
    refused = clickloom(project.folder, "worker", check=False)
    assert refused.returncode == 1 and "deleted before they were read" in refused.stderr
    assert project.manifest().event_counts.impressions == 5
    clickloom(project.folder, "worker", "--until-caught-up", "--reset-offsets")
    assert project.manifest().event_counts.impressions == 15


def test_recreated_topic_stops_the_worker(broker, admin, one_topic):
    topic, project = one_topic
    produce_lines(broker, impressions(topic, range(5)))
    clickloom(project.folder, "worker", "--until-caught-up")
    admin.delete_topics([topic])[topic].result()
    wait_until(lambda: not admin.create_topics([NewTopic(topic, 1)])[topic].exception())
    produce_lines(broker, impressions(topic, range(5, 20)))
    refused = clickloom(project.folder, "worker", check=False)
    assert refused.returncode == 1 and "recreated" in refused.stderr
    assert project.manifest().event_counts.impressions == 5


def test_worker_without_a_broker_setting_says_so(make_project):
    assert "bootstrap_servers" in clickloom(make_project().folder, "worker", check=False).stderr


def test_backlog_of_pages_waits_for_the_ads_in_other_partitions(broker, make_project, tmp_path):
    write_events(Market(8000, seed=2), tmp_path / "pages.jsonl", layout="requests")
    topic, lines = broker.create_topic(5), (tmp_path / "pages.jsonl").read_bytes().splitlines()
    produce_lines(broker, ((topic, line) for line in lines), {"batch.size": 4096})
    small_fetches = {"kafka.client.max_partition_fetch_bytes": 4096, "join.memory": "3MiB"}
    project = make_project(kafka_settings(broker, topic, topic) | small_fetches)
    run_worker(project, Event(), until_caught_up=True)
    reference = Reference(read_events(tmp_path / "pages.jsonl"), project.settings)
    assert_log_matches(project, reference)
    assert project.manifest().event_counts.duplicates == 0


def test_dead_letters_reach_their_topic_and_count_once_replayed(broker, make_project):
    topic, letters = broker.create_topic(1), broker.create_topic(1)
    settings = kafka_settings(broker, topic, topic) | {"kafka.dead_letter_topic": letters}
    row = json.dumps({"timestamp": 1772359200, "sku": "a", "position": 1, "clicked": True})
    produce_lines(broker, [(topic, row)] * 2)
    project = make_project(settings)
    assert run_worker(project, Event(), until_caught_up=True).rejected == 2
    assert read_topic(broker, letters) == [row.encode()] * 2
    project = new_project(project.folder, settings | {"input.fields.ad_id": "sku"})
    assert [replay_dead_letters(project) for _ in range(2)] == [2, 0]
    added = run_worker(project, Event(), until_caught_up=True)
    assert (added.impressions, added.clicks, added.rejected) == (2, 2, 0)


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=7m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root on Linux")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_full_disk_stops_the_worker_with_its_state_intact(broker, small_disk, market_events):
    topic = broker.create_topic(1)
    produce_lines(broker, ((topic, json.dumps(event)) for event in market_events[:500]))
    project = new_project(small_disk, kafka_settings(broker, topic, topic))
    run_worker(project, Event(), until_caught_up=True)
    produce_lines(broker, ((topic, json.dumps(event)) for event in market_events[500:]))
    result = clickloom(project.folder, "worker", check=False)
    assert result.returncode == 1 and "disk is full" in result.stderr
    subprocess.run(["mount", "-o", "remount,size=200m", small_disk], check=True)
    run_worker(project, Event(), until_caught_up=True)
    reference = Reference(market_events, project.settings)
    assert_log_matches(project, reference)
    assert_counters_match(project, reference)
