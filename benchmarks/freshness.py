"""How long an impression takes from a Kafka producer to a Feast lookup, under load.

The peak is the rate at which the worker clears a backlog. Probes, each for an ad of its own, are
then sent among the traffic, and timed from when they were due, so that a late producer counts.
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from feast import FeatureStore

from benchmarks.benchmark import Benchmark, Cases, Found, Goal
from benchmarks.inputs import compile_kernels, events, lines_of
from benchmarks.timing import BenchmarkError, Row, started
from benchmarks.topics import counted, feed, fill, kafka_project
from clickloom_featurestore.project import Project
from clickloom_workers.jobs.init import init_project

PROBES = 1000
_POLL_SECONDS = 0.02


def _feed(project: Project, parts: list[Path], span: range, rate: float, began: Any) -> None:
    """Each step of `span` is traffic, ended by a probe that is named for the step."""

    def with_probes(lines: Iterator[bytes]) -> Iterator[bytes]:
        began.value = time.monotonic()
        for number in span:
            yield from (traffic := list(islice(lines, span.step - 1)))
            name, timestamp = f"probe-{number}", json.loads(traffic[-1])["timestamp"]
            fields = {"impression_id": name, "ad_id": name, "timestamp": timestamp, "position": 1}
            yield json.dumps({"type": "impression", **fields}).encode()

    kafka = project.settings.kafka
    lines = iter(list(islice(lines_of(parts), span.start, span.stop)))  # unpacked beforehand
    feed(kafka.bootstrap_servers, kafka.impressions_topic, with_probes(lines), rate)


def delays_ms(project: Project, parts: list[Path], live: int, rate: float) -> list[float]:
    store, first, every = FeatureStore(str(project.folder)), counted(project), live // PROBES
    span = range(first, first + PROBES * every, every)

    def seen(probes: range) -> int:
        ads = {"ad_id": [f"probe-{probe}" for probe in probes]}
        found = store.get_online_features(["ad_stats:ad_impressions"], ads).to_dict()
        return [*found["ad_impressions"], None].index(None)

    assert not seen(span[:1])
    spawn, delays = get_context("spawn"), list[float]()
    began = spawn.Value("d")
    spawn.Process(target=_feed, args=(project, parts, span, rate, began), daemon=True).start()
    deadline = time.monotonic() + live / rate + 120
    while len(delays) < PROBES and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for _ in range(seen(span[len(delays) : len(delays) + 100])):
            delays.append(
                1000 * (time.monotonic() - began.value - (len(delays) + 1) * every / rate)
            )
    if len(delays) < PROBES:
        raise BenchmarkError(f"Only {len(delays)} of {PROBES} probes showed in a lookup.")
    return delays


@dataclass
class Freshness(Benchmark):
    backlog: int = 1_000_000  # impressions, for the peak
    live: int = 1_000_000  # events among the probes at half the peak, and half as many at a quarter

    TRIAL: ClassVar = {"backlog": 140_000, "live": 40_000}

    def prepare(self) -> None:
        compile_kernels()
        self._parts()

    def cases(self) -> Cases:
        return {
            "quarter": partial(self._measure, "A quarter of the peak", 0.25),
            "half": partial(self._measure, "Half of the peak", 0.5),
        }

    def goals(self, found: Found) -> Iterator[Goal]:
        for row in found.get("half", ()):
            work = "From Kafka to a lookup at half the peak rate, p99"
            yield Goal(work, "The clock", 1, row["p99, s"], "under", " s")

    def _parts(self) -> list[Path]:
        return events(self.backlog + self.live * 3 // 2, days=1)

    @cached_property
    def _caught_up(self) -> tuple[Project, float]:
        """A running worker's project, and its events a second after a fifth of the backlog."""
        self.prepare()
        topic = self.broker.create_topic()
        project = init_project(kafka_project(self.new_folder(), self.broker, topic).folder)
        backlog = fill(self.broker, topic, lines_of(self._parts(), self.backlog))
        worker = self.resources.enter_context(started(project.folder, "worker"))
        from_s, first = worker.wait_for(lambda: counted(project) >= backlog // 5), counted(project)
        until_s = worker.wait_for(lambda: counted(project) >= backlog)
        return project, (backlog - first) / (until_s - from_s)

    def _measure(self, load: str, share: float) -> Iterator[Row]:
        project, peak = self._caught_up
        delays = delays_ms(project, self._parts(), int(self.live * 2 * share), peak * share)
        p50, p99, longest = (np.percentile(delays, [50, 99, 100]) / 1000).tolist()
        seconds = {"Median, s": p50, "p99, s": p99, "Longest, s": longest}
        yield {"Load": load, "Events a second": peak * share, **seconds}
