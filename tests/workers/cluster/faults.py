"""A seeded storm of faults on a running cluster, and then a check of every replica.

`make faults` runs 200 faults. CI runs `make faults FAULTS=11`, which is one of each kind.
"""

import argparse
import json
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewPartitions

from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from infra.broker import QUICK_RESTART, local_broker
from tests.conftest import new_project, read_events, wait_until, write_lines
from tests.infra.topics import kafka_settings
from tests.reference import Reference
from tests.verify import assert_counters_match, assert_log_matches, logged_impressions
from tests.workers.cluster.hosts import Host

TIMEOUT_S = 3
# Small tables, so that there is nearly always a flush or an eviction to interrupt.
SETTINGS = {"counters.memory": "512KiB", "join.memory": "6MiB", "cluster.timeout": f"{TIMEOUT_S}s"}
FAULTS = (
    "kill_join",
    "kill_store",
    "kill_embed",
    "kill_one_child",
    "kill_in_recovery",
    "kill_in_flush",
    "join_or_leave",
    "freeze",
    "kill_broker",
    "add_partitions",
    "abort_input",
)


class Storm:
    """Partition 0 of the impressions stays idle, and clicks are held back for long periods."""

    def __init__(self, folder, broker, seed, events):
        self.broker, self.chance, self.unsent = broker, random.Random(seed), list(events)
        self.topics = {"impression": broker.create_topic(3), "click": broker.create_topic(2)}
        self.partitions, self.held_clicks = 3, []
        settings = SETTINGS | kafka_settings(broker, *self.topics.values())
        settings["cluster.name"] = self.topics["impression"]
        self.whole = Host(folder / "whole", settings)
        self.embed = Host(folder / "embed", settings, "--role", "embed")
        self.store = Host(folder / "store", settings, "--role", "store")
        self.join = Host(folder / "join", settings, "--role", "join")
        self.visitor = Host(folder / "visitor", settings, "--role", "join")
        self.replicas = [self.whole, self.embed, self.store]
        self.hosts = [*self.replicas, self.join]
        self.client = {"bootstrap.servers": broker.bootstrap_servers, "log_level": 0}
        self.producer = Producer(self.client | {"enable.idempotence": True})

    def feed(self, count, with_clicks=False):
        events, self.unsent = self.unsent[:count], self.unsent[count:]
        self.held_clicks += [event for event in events if event["type"] == "click"]
        events = [event for event in events if event["type"] != "click"]
        if with_clicks or self.chance.random() < 0.15:
            events, self.held_clicks = events + self.held_clicks, []
        for event in events:
            partitions = range(2) if event["type"] == "click" else range(1, self.partitions)
            topic = self.topics.get(event["type"], self.topics["impression"])
            self.producer.produce(
                topic, json.dumps(event), partition=self.chance.choice(partitions)
            )
        assert self.producer.flush(120) == 0

    def wait_for_work(self, size):
        """Feed until a replica commits, so that the next fault hits a cluster that is at work."""
        before = [host.event_counts for host in self.replicas]
        self.feed(size)
        wait_until(
            lambda: self.all_running() and [h.event_counts for h in self.replicas] != before, 180
        )
        self.feed(size)
        time.sleep(self.chance.random() * 0.4)

    def all_running(self):
        for host in self.hosts:
            host.assert_running()
        return True

    def restart(self, host):
        host.kill()
        host.start()

    def kill_join(self):
        self.restart(self.join)

    def kill_store(self):
        self.restart(self.store)

    def kill_embed(self):
        self.restart(self.chance.choice([self.embed, self.whole]))

    def kill_one_child(self):
        with suppress(psutil.NoSuchProcess):
            self.chance.choice(wait_until(self.whole.children)).kill()

    def kill_in_recovery(self):
        host = self.chance.choice(self.replicas)
        self.restart(host)
        manifest = host.project.log / "manifest.json"  # written again as recovery begins
        before = manifest.exists() and manifest.stat().st_mtime_ns
        wait_until(lambda: manifest.exists() and manifest.stat().st_mtime_ns != before)
        time.sleep(self.chance.random() * 0.5)
        self.restart(host)

    def kill_in_flush(self):
        def flushing():
            return [host for host in self.replicas if flush_started(host) > since_ns]

        def flush_started(host):
            with suppress(FileNotFoundError):
                for draft in host.project.counters.glob("flush-*.sst"):
                    return draft.stat().st_mtime_ns
            return 0

        since_ns = time.time_ns()
        self.feed(600)
        self.restart(wait_until(flushing, 180, every_s=0.0005)[0])

    def join_or_leave(self):
        if self.visitor in self.hosts:
            self.hosts.remove(self.visitor)
            self.visitor.stop()
        else:
            self.hosts.append(self.visitor.start())

    def freeze(self):
        host = self.chance.choice([self.whole, self.join, self.embed])
        host.signal(signal.SIGSTOP)
        self.feed(100)
        time.sleep(TIMEOUT_S + 2)
        host.signal(signal.SIGCONT)

    def kill_broker(self):
        self.broker.kill()
        self.broker.start()

    def add_partitions(self):
        admin, topic = AdminClient(self.client), self.topics["impression"]
        self.partitions += 1
        admin.create_partitions([NewPartitions(topic, self.partitions)])[topic].result()
        wait_until(
            lambda: (
                len(self.producer.list_topics(topic).topics[topic].partitions) == self.partitions
            )
        )

    def abort_input(self):
        producer = Producer(self.client | {"transactional.id": "aborter"})
        producer.init_transactions(60)
        producer.begin_transaction()
        for event in self.unsent[:50]:
            bogus = event | {"impression_id": f"aborted-{self.chance.random()}", "request_id": None}
            producer.produce(self.topics["impression"], json.dumps(bogus), partition=1)
        producer.flush(60)
        producer.abort_transaction(60)


def run(folder, broker, seed, faults):
    """Each kind of fault comes once before any comes again. Returns their counts."""
    write_events(Market(650 * faults, seed), folder / "clean.jsonl")
    events = read_events(folder / "clean.jsonl")
    noisy = [each for at, e in enumerate(events) for each in [e] * (1 + (at % 97 == 0))]
    noisy += [{"type": "impression", "ad_id": "no timestamp"}, {"type": "scroll"}]
    undisturbed = new_project(folder / "undisturbed")
    expected = ingest(undisturbed, [write_lines(folder / "noisy.jsonl", noisy)]).added
    storm, done = Storm(folder, broker, seed, noisy), Counter()
    try:
        for host in storm.hosts:
            host.start()
        while done.total() < faults:
            for fault in storm.chance.sample(FAULTS, len(FAULTS))[: faults - done.total()]:
                storm.wait_for_work(250)
                assert storm.unsent
                print(f"fault {done.total() + 1}: {fault}", flush=True)
                getattr(storm, fault)()
                done[fault] += 1
        storm.feed(len(storm.unsent), with_clicks=True)
        for host in storm.replicas:
            wait_until(lambda host=host: storm.all_running() and host.event_counts == expected, 240)
        for host in storm.hosts:
            host.stop()
    finally:
        for host in (*storm.hosts, storm.visitor):
            host.kill()
    reference = Reference(events, undisturbed.settings)
    for host in storm.replicas:
        assert "Traceback" not in host.errors and host.event_counts == expected
        assert_log_matches(host.project, reference)
        assert_counters_match(host.project, reference)
    orders = [logged_impressions(host.project)["id"] for host in storm.replicas]
    assert all(order.equals(orders[0]) for order in orders)
    return done


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="clickloom-faults-"))
    print(f"Working in {folder}, which is kept if the run fails.", flush=True)
    with local_broker(QUICK_RESTART) as broker:
        done = run(folder, broker, arguments.seed, arguments.faults)
    shutil.rmtree(folder)
    print(f"Every replica equals the reference after {done.total()} faults: {dict(done)}")


if __name__ == "__main__":
    main()
