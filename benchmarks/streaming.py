"""CPU for each impression read from Kafka: both wirings, the ceiling, and three stream processors.

Ours has the default settings and includes starting, flushing and stopping. The broker's CPU is left
out for all. The peers and the cluster get the start of the same log.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from threading import Event
from typing import ClassVar, NamedTuple

import numpy as np
import polars as pl
from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from benchmarks.benchmark import Benchmark, Cases, Found, Goal, progress
from benchmarks.inputs import compile_kernels, events, lines_of
from benchmarks.stream_peers import FAUST, QUIX, STREAMS, Peer, our_counts, peer_cpu_s
from benchmarks.timing import Cost, Row, clickloom, require_equal, started
from benchmarks.topics import counted, fill, kafka_project
from clickloom_featurestore.embedding.matrix import MatrixReader
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_workers.cluster.topics import Names
from clickloom_workers.kafka.client import open_consumer
from clickloom_workers.kafka.source import KafkaSource

PARTITIONS = 4
_COST = "µs of CPU an impression"
_ROLES = {"join": "Cluster: `join`", "embed": "Cluster: `embed`, with its store"}
_STORE, _SUMMED = "Cluster: `store`", "Cluster: `join` and `embed` summed"
_HOUR_US = 3_600_000_000
_WARM_UP = 2000


class Topic(NamedTuple):
    name: str
    impressions: int
    events: int

    def partitions(self, *offset: int) -> list[TopicPartition]:
        return [TopicPartition(self.name, number, *offset) for number in range(PARTITIONS)]


def _row(work: str, impressions: int, cpu_s: float) -> Row:
    costs = {_COST: 1e6 * cpu_s / impressions, "Per CPU-second": impressions / cpu_s}
    return {"Work": work, "Impressions": impressions, **costs}


def _role_cpu_s(project: Project, role: str, finished: Callable[[], object]) -> float:
    with started(project.folder, "worker", "--cluster", "--role", role) as host:
        host.wait_for(finished, 600)
        return host.stop().cpu_s


def _is_trained(project: Project) -> bool:
    return MatrixReader(project.matrix).trained_until_us > project.manifest().newest_us - _HOUR_US


def _require_counted(project: Project) -> None:
    """The last ad's counter, against the decayed sum of its logged impressions."""
    with open_log(project.log) as log:
        shown, now_us = log.scan(IMPRESSIONS), log.manifest.newest_us
        ad_id = shown.select(pl.last("ad_id")).collect().item()
        times_us = shown.filter(ad_id=ad_id).select("time_us").collect().to_numpy()
    expected = np.exp2((times_us - now_us) / project.settings.counters.half_life.us).sum()
    found = OnlineReader(project).read({"ad_id": [ad_id]})
    np.testing.assert_allclose(found.values[found.names.index("ad_impressions")], expected, 1e-6)


@dataclass
class Streaming(Benchmark):
    impressions: int = 10_000_000
    cluster: int = 1_500_000  # the first impressions, as are the rest; the ceiling takes these too
    streams: int = 300_000
    quix: int = 100_000
    faust: int = 5000

    TRIAL: ClassVar = {
        "impressions": 20_000,
        "cluster": 10_000,
        "streams": 5000,
        "quix": 2000,
        "faust": 200,
    }

    def prepare(self) -> None:
        compile_kernels()
        for size in (self.streams, self.quix, self.faust):
            our_counts(events(self.impressions), size)

    def cases(self) -> Cases:
        return {
            "embedded": self._embedded,
            "ceiling": self._ceiling,
            "streams": partial(self._peer, STREAMS, self.streams),
            "quix": partial(self._peer, QUIX, self.quix),
            "faust": partial(self._peer, FAUST, self.faust),
            "cluster": self._cluster,
        }

    def tables(self, found: Found) -> dict[str, list[Row]]:
        rows = [row for each in found.values() for row in each]
        costs = {row["Work"]: row[_COST] for row in found.get("cluster", ()) if "Work" in row}
        roles = {"`join`, in all": _ROLES["join"], "Each `store`": _STORE}
        roles["The `embed` leader"] = _ROLES["embed"]
        sizing = [
            {"Impressions a second": rate}
            | {title: round(rate * costs[role] / 1e6, 1) for title, role in roles.items()}
            for rate in (10_000, 50_000, 100_000, 200_000, 1_000_000)
            if _STORE in costs
        ]
        return {
            "streaming": [row for row in rows if "Work" in row],
            "worker": [row for row in rows if "Work" not in row],
            "sizing": sizing,
        }

    def goals(self, found: Found) -> Iterator[Goal]:
        whole = "Kafka to join, counters, embedding and log, per CPU-second"
        for case, peer, target in (
            ("quix", QUIX, 20),
            ("faust", FAUST, 200),
            ("streams", STREAMS, 2),
        ):
            if case in found and "embedded" in found:
                ratio = found[case][0][_COST] / found["embedded"][0][_COST]
                yield Goal(whole, peer.title, target, ratio)
        for row in found.get("cluster", ()):
            if row["Work"] == _SUMMED:
                ratio = found["cluster"][0][_COST] / row[_COST]
                yield Goal(
                    "Cluster wiring, all roles' CPU summed", "Our embedded wiring", 0.6, ratio
                )

    def _topic(self, impressions: int) -> Topic:
        lines = lines_of(events(self.impressions), impressions)
        name = self.broker.create_topic(PARTITIONS)
        progress(f"  producing {impressions:,} impressions")
        return Topic(name, impressions, fill(self.broker, name, lines, PARTITIONS))

    @cached_property
    def _start(self) -> Topic:
        return self._topic(self.cluster)

    @cached_property
    def _warm_up(self) -> Topic:
        """A worker has read it, so its kernels are compiled."""
        compile_kernels()
        topic = self._topic(_WARM_UP)
        clickloom(self._project(topic).folder, "worker", "--until-caught-up")
        return topic

    def _project(self, topic: Topic) -> Project:
        return kafka_project(self.new_folder(), self.broker, topic.name)

    def _worker(self, topic: Topic) -> tuple[Project, Cost]:
        self._warm_up  # noqa: B018
        project = self._project(topic)
        with started(project.folder, "worker", "--until-caught-up") as worker:
            for fifths in range(1, 5):
                worker.wait_for(lambda goal=topic.events * fifths // 5: counted(project) >= goal)
                progress(f"  {counted(project):,} events")
            cost = worker.finish()
        event_counts = project.manifest().event_counts
        found = (
            event_counts.impressions,
            event_counts.impressions + event_counts.clicks + event_counts.late_clicks,
        )
        require_equal("Impressions and events", found, (topic.impressions, topic.events))
        require_equal("Trained to the last hour", _is_trained(project), True)
        _require_counted(project)
        return project, cost

    def _embedded(self) -> Iterator[Row]:
        cost = self._worker(self._topic(self.impressions))[1]
        yield _row("Embedded worker", self.impressions, cost.cpu_s)
        yield {
            "Impressions": self.impressions,
            "Seconds": cost.wall_s,
            "Impressions a second": self.impressions / cost.wall_s,
            "Peak MiB": cost.peak_mib,
            "Longest stall, s": cost.stall_s,
        }

    def _ceiling(self) -> Iterator[Row]:
        def consume(topic: Topic) -> int:
            with closing(open_consumer(self._project(topic).settings.kafka, "ceiling")) as consumer:
                consumer.assign(topic.partitions(OFFSET_BEGINNING))
                taken = 0
                while taken < topic.events:
                    taken += sum(not each.error() for each in consumer.consume(2048, 0.1))
                return taken

        def decode(topic: Topic) -> int:
            project = self._project(topic)
            with closing(KafkaSource(project.settings, project.manifest(), None, False)) as source:
                return sum(len(batch.events) for batch in source.batches(Event(), True))

        decode(self._warm_up)
        for work, read in (("Consuming alone", consume), ("Consuming and decoding alone", decode)):
            topic, started_s = self._start, time.process_time()
            require_equal("Events", read(topic), topic.events)
            yield _row(work, topic.impressions, time.process_time() - started_s)

    def _peer(self, peer: Peer, impressions: int) -> Iterator[Row]:
        parts = events(self.impressions)
        cpu_s = peer_cpu_s(peer, self.broker, parts, impressions, self.new_folder())
        yield _row(peer.title, impressions, cpu_s)

    def _cluster(self) -> Iterator[Row]:
        """The roles run one after another, so that each has the machine to itself."""
        topic = self._start
        embedded, cost = self._worker(topic)
        yield _row("Embedded worker, on the cluster's input", topic.impressions, cost.cpu_s)
        goal, (join, embed, store) = embedded.manifest(), map(self._project, [topic] * 3)

        def replicated(project: Project) -> bool:
            return project.manifest().event_counts == goal.event_counts

        def trained() -> bool:
            return replicated(embed) and _is_trained(embed)

        _role_cpu_s(embed, "embed", (embed.log / "manifest.json").exists)  # founds the cluster
        group = open_consumer(join.settings.kafka, Names.of(join.settings).join_group)
        with closing(group):

            def relayed() -> bool:
                return sum(p.offset for p in group.committed(topic.partitions())) == topic.events

            join_s = _role_cpu_s(join, "join", relayed)
        yield _row(_ROLES["join"], topic.impressions, join_s)
        embed_s = _role_cpu_s(embed, "embed", trained)
        yield _row(_ROLES["embed"], topic.impressions, embed_s)
        yield _row(_SUMMED, topic.impressions, join_s + embed_s)
        store_s = _role_cpu_s(store, "store", partial(replicated, store))
        yield _row(_STORE, topic.impressions, store_s)
