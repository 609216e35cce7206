"""How long an impression takes from a Kafka producer to a Feast lookup, at half the peak rate.

The peak is the rate at which the worker clears a backlog. Probes, each for an ad of its own, are
then sent among the traffic, and timed from when they were due, so that a late producer counts.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from feast import FeatureStore
from msgspec.structs import astuple

from benchmarks.feast_peer import CLICKLOOM, kafka_project, produce, running, wait_for
from benchmarks.timing import print_rows
from clickloom_featurestore.project import Project
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from infra.broker import running_broker

PROBES = 1000
_POLL_SECONDS = 0.005


def _feed(project: Project, path: Path, first: int, every: int, rate: float, started: Any) -> None:
    def with_probes(lines: Iterator[bytes]) -> Iterator[bytes]:
        started.value = time.monotonic()
        for probe in range(PROBES):
            yield from (traffic := list(islice(lines, every - 1)))
            name, timestamp = f"probe-{probe}", json.loads(traffic[-1])["timestamp"]
            fields = {"impression_id": name, "ad_id": name, "timestamp": timestamp, "position": 1}
            yield json.dumps({"type": "impression", **fields}).encode()

    kafka = project.settings.kafka
    with path.open("rb") as file:
        next(islice(file, first - 1, None))
        produce(kafka.bootstrap_servers, kafka.impressions_topic, with_probes(file), rate)


def peak_rate(project: Project, backlog: int) -> float:
    """Events a second, from the first fifth of the backlog on, which leaves out starting up."""

    def counted() -> int:
        return sum(astuple(project.manifest().tallies))

    wait_for(lambda: counted() >= backlog // 5)
    started, first = time.monotonic(), counted()
    wait_for(lambda: counted() >= backlog)
    return (backlog - first) / (time.monotonic() - started)


def delays_ms(project: Project, path: Path, first: int, live: int, rate: float) -> list[float]:
    store, every = FeatureStore(str(project.folder)), live // PROBES

    def seen(probes: range) -> int:
        ads = {"ad_id": [f"probe-{probe}" for probe in probes]}
        found = store.get_online_features(["ad_stats:ad_impressions"], ads).to_dict()
        return [*found["ad_impressions"], None].index(None)

    assert not seen(range(1))
    spawn, delays = get_context("spawn"), list[float]()
    started = spawn.Value("d")
    feed = spawn.Process(
        target=_feed, args=(project, path, first, every, rate, started), daemon=True
    )
    feed.start()
    deadline = time.monotonic() + live / rate + 120
    while len(delays) < PROBES and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        waiting = range(len(delays), min(len(delays) + 100, PROBES))
        for probe in waiting[: seen(waiting)]:
            delays.append(1000 * (time.monotonic() - started.value - (probe + 1) * every / rate))
    if len(delays) < PROBES:
        raise SystemExit(f"Only {len(delays)} of {PROBES} probes showed in a lookup.")
    return delays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backlog", type=int, default=1_000_000, help="events, for the peak")
    parser.add_argument("--live", type=int, default=1_000_000, help="events among the probes")
    parser.add_argument("--share", type=float, default=0.5, help="of the peak rate, to send at")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, running_broker() as broker:
        path, topic = Path(name, "events.jsonl"), broker.create_topic()
        write_events(Market(options.backlog + options.live, seed=100, days=1), path)
        project = kafka_project(Path(name, "project"), broker, topic)
        with path.open("rb") as file:
            produce(broker.bootstrap_servers, topic, islice(file, options.backlog))
        with running(*CLICKLOOM, "-C", project.folder, "worker"):
            peak = peak_rate(project, options.backlog)
            rate = peak * options.share
            delays = delays_ms(project, path, options.backlog, options.live, rate)
    p50, p99, longest = np.percentile(delays, [50, 99, 100]).tolist()
    result = {"peak events/s": peak, "sent events/s": rate, "probes": PROBES}
    result |= {"p50 ms": p50, "p99 ms": p99, "max ms": longest}
    print_rows([result])


if __name__ == "__main__":
    main()
