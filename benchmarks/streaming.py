"""CPU for each impression read from Kafka: both wirings, each role, the ceiling and Quix Streams.

Ours has the default settings and includes starting, folding and stopping. The broker's CPU is left
out for all. Quix gets the first part of the same impressions, and its start-up is left out.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Producer, TopicPartition

from benchmarks.feast_peer import CLICKLOOM, kafka_project, produce, wait_for
from benchmarks.timing import PEER_PYTHON, clickloom, print_rows
from clickloom_featurestore.matrix import MatrixReader
from clickloom_featurestore.project import Project
from clickloom_workers.cluster.topics import Names
from clickloom_workers.kafka.client import open_consumer, poll
from clickloom_workers.reading.messages import MessageDecoder
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from infra.broker import Broker, running_broker

PARTITIONS = 4
_HOUR_US = 3_600_000_000


def ceiling_cpu_s(project: Project, messages: int) -> float:
    kafka, decoder = project.settings.kafka, MessageDecoder(project.settings)
    with closing(open_consumer(kafka, "ceiling")) as consumer:
        topic, started = kafka.impressions_topic, time.process_time()
        consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
        while messages:
            if polled := poll(consumer)[0]:
                decoder.decode([message.value() for message in polled], str, None)
            messages -= len(polled)
        return time.process_time() - started


def role_cpu_s(project: Project, role: str, finished: Callable[[], object]) -> float:
    command = [*CLICKLOOM, "-C", str(project.folder), "worker", "--cluster", "--role", role]
    process = subprocess.Popen(command)
    try:
        wait_for(finished, 3600)
    finally:
        process.terminate()
    usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime


def cluster_cpu_s(projects: list[Project], embedded: Project, messages: int) -> dict[str, float]:
    """The roles run one after another, so that each has the machine to itself."""
    join, embed, store = projects
    goal, settings = embedded.manifest(), join.settings
    partitions = [TopicPartition(settings.kafka.impressions_topic, n) for n in range(PARTITIONS)]

    def replicated(project: Project) -> bool:
        return project.manifest().tallies == goal.tallies

    def trained() -> bool:
        trained_us = MatrixReader(embed.matrix).trained_until_us
        return replicated(embed) and trained_us > goal.newest_us - 2 * _HOUR_US

    role_cpu_s(embed, "embed", (embed.log / "manifest.json").exists)  # founds the cluster
    with closing(open_consumer(settings.kafka, Names.of(settings).join_group)) as group:

        def relayed() -> bool:
            return sum(each.offset for each in group.committed(partitions)) == messages

        costs = {"join": role_cpu_s(join, "join", relayed)}
    costs["embed"] = role_cpu_s(embed, "embed", trained)
    costs["store"] = role_cpu_s(store, "store", lambda: replicated(store))
    return costs


def quix_cpu_s(broker: Broker, project: Project, path: Path, count: int) -> float:
    with path.open("rb") as file:
        lines = list(islice((line for line in file if b'"impression"' in line[:24]), count))
    topic, producer = (
        broker.create_topic(1),
        Producer({"bootstrap.servers": broker.bootstrap_servers}),
    )
    for line in lines:
        producer.produce(topic, line, b"all")
        producer.poll(0)
    producer.flush()
    on_top = [event["ad_id"] for event in map(msgspec.json.decode, lines) if event["position"] == 1]
    families = {name: family.fields for name, family in project.settings.families.items()}
    arguments = [broker.bootstrap_servers, topic, path.with_name("quix"), count]
    arguments += [json.dumps(families).replace("age_band", "age"), on_top[0]]
    peer = Path(__file__).with_name("quix_peer.py")
    result = json.loads(subprocess.check_output([PEER_PYTHON, peer, *map(str, arguments)]))
    assert result["top_count"] == on_top.count(on_top[0])
    return float(result["cpu_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=2_000_000)
    parser.add_argument("--peer-impressions", type=int, default=60_000)
    size, peer_size = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as name, running_broker() as broker:
        folder, topic = Path(name), broker.create_topic(PARTITIONS)
        counts = write_events(Market(size, seed=100), folder / "events.jsonl")
        with (folder / "events.jsonl").open("rb") as file:
            produce(broker.bootstrap_servers, topic, file)
        os.environ["CLICKLOOM_CLUSTER__NAME"] = topic
        names = ("embedded", "join", "embed", "store")
        embedded, *hosts = (kafka_project(folder / each, broker, topic) for each in names)
        messages = counts.impressions + counts.clicks
        whole = clickloom(embedded.folder, "worker", "--until-caught-up")
        roles = cluster_cpu_s(hosts, embedded, messages)
        costs_s = {
            "Consuming and decoding alone": ceiling_cpu_s(embedded, messages) / size,
            "Embedded worker": whole.cpu_s / size,
            "Cluster: join": roles["join"] / size,
            "Cluster: store": roles["store"] / size,
            "Cluster: embed, with its store": roles["embed"] / size,
            "Cluster: join and embed together": (roles["join"] + roles["embed"]) / size,
            "Quix Streams, counters alone": quix_cpu_s(
                broker, embedded, folder / "events.jsonl", peer_size
            )
            / peer_size,
        }
    print_rows(
        [
            {
                "Work": work,
                "µs of CPU an impression": cost * 1e6,
                "Impressions per CPU-second": 1 / cost,
                "Cost against the embedded worker": cost / costs_s["Embedded worker"],
            }
            for work, cost in costs_s.items()
        ]
    )
    print(f"\nThe embedded worker took {whole.wall_s:.1f} s and at most {whole.peak_mib:,.0f} MiB.")


if __name__ == "__main__":
    main()
