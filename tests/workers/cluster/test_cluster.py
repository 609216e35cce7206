import json
import signal
import time
from threading import Event

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from clickloom_models.errors import ClickloomError
from clickloom_workers.cluster.group import FRESH_S
from clickloom_workers.jobs.cluster_host import run_host
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.worker import run_worker
from clickloom_workers.maintenance.backup import backup
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from tests.conftest import read_events, wait_until, write_lines
from tests.infra.topics import produce_lines
from tests.reference import Reference
from tests.verify import assert_counters_match, assert_log_matches

QUICK_FAILOVER = {"cluster.timeout": "4s"}


def wait_for(host, reference):
    expected = len(reference.impressions), sum("click_us" in row for row in reference.impressions)
    wait_until(
        lambda: (
            host.assert_running()
            or (host.event_counts.impressions, host.event_counts.clicks) == expected
        )
    )


def test_backfill_then_one_worker_then_a_cluster_then_a_restored_replica_and_a_kill(
    cluster, broker, market_events, tmp_path
):
    def produce(events):
        produce_lines(broker, ((cluster.topic, json.dumps(event)) for event in events))

    first = cluster.host(settings=QUICK_FAILOVER)
    ingest(first.project, [write_lines(tmp_path / "backfill.jsonl", market_events[:4000])])
    produce(market_events[3000:6000])
    assert run_worker(first.project, Event(), until_caught_up=True).duplicates == 1000
    produce(market_events[6000:9000])
    first.start()
    wait_for(first, Reference(market_events[:9000], first.project.settings))

    with pytest.raises(ClickloomError, match="clickloom restore"):
        run_host(cluster.host().project, Event(), roles=["store"])
    with pytest.raises(ClickloomError, match=r"join\.window"):
        run_host(cluster.host(settings={"join.window": "1h"}).project, Event(), roles=["join"])

    backup(first.project, tmp_path / "backup")
    second = cluster.host("--role", "store", settings={"cluster.backup": str(tmp_path / "backup")})
    second.start()
    produce(market_events[9000:11_000])
    first.kill()  # with events on their way
    first.start()
    produce(market_events[11_000:])
    reference = Reference(market_events, first.project.settings)
    for host in (second, first):
        wait_for(host, reference)
        host.stop()
        assert host.event_counts.duplicates == 1000
        assert_log_matches(host.project, reference)
        assert_counters_match(host.project, reference)

    with pytest.raises(ClickloomError, match="is a replica"):
        ingest(second.project, [tmp_path / "backfill.jsonl"])
    added = run_worker(second.project, Event(), until_caught_up=True, leave_cluster=True)
    assert (added.impressions, added.duplicates) == (0, 0)
    ingest(second.project, [tmp_path / "backfill.jsonl"])


def test_backlog_of_pages_waits_for_ads_that_another_worker_reads(cluster, broker, tmp_path):
    write_events(Market(8000, seed=2), tmp_path / "pages.jsonl", layout="requests")
    lines = (tmp_path / "pages.jsonl").read_bytes().splitlines()
    slow = cluster.host("--role", "join", settings={"kafka.client.max_partition_fetch_bytes": 4096})
    whole = cluster.host()
    whole.start(), slow.start()
    admin, group = (
        AdminClient({"bootstrap.servers": broker.bootstrap_servers}),
        f"{cluster.topic}.join",
    )

    def members():
        answer = admin.describe_consumer_groups([group])[group]
        return [] if answer.exception() else answer.result().members

    wait_until(
        lambda: sum(bool(m.assignment and m.assignment.topic_partitions) for m in members()) == 2
    )
    for host in (whole, slow):  # so that both wake to a backlog
        host.signal(signal.SIGSTOP)
    produce_lines(broker, ((cluster.topic, line) for line in lines), {"batch.size": 4096})
    time.sleep(FRESH_S)
    for host in (whole, slow):
        host.signal(signal.SIGCONT)
    events = read_events(tmp_path / "pages.jsonl")
    reference = Reference(events, whole.project.settings)
    wait_for(whole, reference)
    assert_log_matches(whole.project, reference)
    wait_until(lambda: whole.event_counts.ads == sum(event["type"] == "ad" for event in events))
    slow.stop()
    assert len(members()) <= 1  # it has left the group, with no wait for its timeout


def test_replica_behind_the_retention_is_told_to_restore(cluster, broker, market_events):
    produce_lines(broker, ((cluster.topic, json.dumps(event)) for event in market_events[:50]))
    first = cluster.host().start()
    wait_until(lambda: first.event_counts.impressions)
    admin = AdminClient({"bootstrap.servers": broker.bootstrap_servers})
    for deletion in admin.delete_records(
        [TopicPartition(f"{cluster.topic}.events", 0, 1)]
    ).values():
        deletion.result()
    with pytest.raises(ClickloomError, match="no longer holds offset 0"):
        run_host(cluster.host().project, Event(), roles=["store"])


def test_internal_topic_made_wrongly_is_refused(cluster, broker):
    admin, topic = (
        AdminClient({"bootstrap.servers": broker.bootstrap_servers}),
        f"{cluster.topic}.events",
    )
    admin.create_topics([NewTopic(topic, 2)])[topic].result()
    with pytest.raises(ClickloomError, match="has partitions 2, and needs 1"):
        run_host(cluster.host().project, Event())
