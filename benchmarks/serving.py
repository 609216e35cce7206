"""Online lookups and HTTP scoring, beside stock Feast on Redis, through `to_dict()`.

Both serve all of `click_features`. Redis holds only the keys that it is asked for, ready made, and
nothing writes to it. clickloom computes every value, the prediction too, and never sees a request
twice. The two take turns, so that both meet the same load from the worker.
"""

import argparse
import gc
import http.client
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from feast import FeatureStore
from msgspec.structs import astuple
from rocksdict import AccessType, Rdict

from benchmarks.feast_peer import (
    CLICKLOOM,
    assert_same,
    kafka_project,
    milliseconds,
    produce,
    running,
    stock_store,
    wait_for,
)
from benchmarks.timing import clickloom, print_rows
from clickloom_featurestore.cells.disk import DATABASE
from clickloom_featurestore.project import Project
from clickloom_featurestore.rocks import rocks_options
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from infra.broker import running_broker
from infra.redis_server import HOST, free_port, running_redis, wait_for_port

Page = list[dict[str, str]]
ROUNDS = 20
# For each size of page: how many Redis holds, and the calls a round to Redis and to clickloom.
PLANS = {20: (100, 20, 100), 200: (5, 1, 15)}


def pages(impressions: list[dict[str, Any]], ads: int, seed: int) -> Iterator[Page]:
    """Searches still to come, each with ads shown for its query, then others by popularity."""
    shown, draw = defaultdict(list), random.Random(seed)
    for row in impressions:
        shown[row["query"]].append(row["ad_id"])
    while True:
        row = draw.choice(impressions)
        others = (other["ad_id"] for other in draw.choices(impressions, k=4 * ads))
        candidates = islice(dict.fromkeys([*shown[row["query"]][: 4 * ads], *others]), ads)
        user = row.get("user_id") or ""
        yield [{"user_id": user, "query": row["query"], "ad_id": ad} for ad in candidates]


def lookup(store: FeatureStore) -> Callable[[Page], dict[str, list[Any]]]:
    service = store.get_feature_service("click_features")
    return lambda page: store.get_online_features(service, page).to_dict()


def fill_redis(stock: FeatureStore, ours: FeatureStore, held: list[Page], now_us: int) -> None:
    """From the history, so that agreeing with the live counters shows something."""
    rows = pd.DataFrame([row for page in held for row in page])
    rows["event_timestamp"] = pd.Timestamp(now_us + 1, unit="us", tz="UTC")
    values = ours.get_historical_features(rows, ours.get_feature_service("click_features")).to_df()
    for view in stock.list_feature_views():
        names = [feature.name for feature in view.features]
        known = values[[*view.join_keys, "event_timestamp", *names]].dropna(how="all", subset=names)
        if len(known):
            stock.write_to_online_store(view.name, known.drop_duplicates(view.join_keys))


def compare(
    case: str,
    ours: Callable[[Page], object],
    theirs: Callable[[Page], object],
    fresh: Iterator[Page],
    held: list[Page],
    their_calls: int | None = None,
) -> dict[str, Any]:
    size, again = len(held[0]), cycle(held)
    _, calls, our_calls = PLANS[size]
    turns = [list(islice(fresh, our_calls)) for _ in range(ROUNDS + 1)]
    mine, other = [], []
    gc.collect()
    gc.freeze()  # or both sides would pay for walking the benchmark's own data
    for turn in turns:
        mine.append(milliseconds(ours, turn))
        other.append(milliseconds(theirs, list(islice(again, their_calls or calls))))
    (p50, p99), (their_p50, their_p99) = (np.percentile(t[1:], [50, 99]) for t in (mine, other))
    print(f"measured {case}, {size} ads", file=sys.stderr)
    return {
        "case": case,
        "ads": size,
        "clickloom p50 ms": p50,
        "p99 ms": p99,
        "Feast p50 ms": their_p50,
        "Feast p99 ms": their_p99,
        "p50 ratio": their_p50 / p50,
        "p99 ratio": their_p99 / p99,
    }


def _feed(servers: str, topic: str, path: Path, first: int, rate: float) -> None:
    with path.open("rb") as file:
        produce(servers, topic, islice(file, first, None), rate)


@contextmanager
def feeding(project: Project, path: Path, rate: float) -> Iterator[None]:
    """Carry on from where the log has got to."""
    kafka, before = project.settings.kafka, project.manifest().tallies
    first = sum(astuple(before))
    arguments = kafka.bootstrap_servers, kafka.impressions_topic, path, first, rate
    process = get_context("spawn").Process(target=_feed, args=arguments, daemon=True)
    process.start()
    try:
        wait_for(lambda: project.manifest().tallies.impressions > before.impressions + rate)
        started, counted = time.monotonic(), project.manifest().tallies.impressions
        yield
        if not process.is_alive():
            raise SystemExit("The events ran out. Give more with --live, or lower --rate.")
        counted = project.manifest().tallies.impressions - counted
        taken = counted / (time.monotonic() - started)
        print(f"the worker took {taken:,.0f} impressions a second", file=sys.stderr)
    finally:
        process.kill()
        process.join()


@contextmanager
def paused(worker: subprocess.Popen) -> Iterator[None]:
    """An idle worker goes on closing windows and training, which would move the similarities."""
    worker.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        worker.send_signal(signal.SIGCONT)


def state_bytes(project: Project) -> int:
    """What the counters would fill in the table: 32 bytes for each 24 in RocksDB."""
    path = str(project.counters / DATABASE)
    database = Rdict(path, rocks_options(), access_type=AccessType.read_only())
    return sum(map(len, database.values())) * 32 // 24


@contextmanager
def posting(command: list[object], path: str) -> Iterator[Callable[[object], Any]]:
    port = free_port()
    with running(*command, "--host", HOST, "--port", port) as server:
        wait_for_port(port, server)
        connection = http.client.HTTPConnection(HOST, port)

        def post(body: object) -> Any:
            connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise SystemExit(response.read().decode())
            return json.loads(response.read())

        yield post


def compare_servers(
    project: Project, stock: FeatureStore, fresh: Iterator[Page], held: list[Page]
) -> dict[str, Any]:
    feast = [Path(sys.executable).with_name("feast"), "-c", stock.repo_path, "serve"]
    feast += ["--no-access-log", "--registry_ttl_sec", 3600, "--keep-alive-timeout", 600]
    with (
        posting(feast, "/get-online-features") as theirs,
        posting([*CLICKLOOM, "-C", project.folder, "serve"], "/score") as ours,
    ):

        def score(page: Page) -> Any:
            ads = [row["ad_id"] for row in page]
            return ours({"query": page[0]["query"], "user_id": page[0]["user_id"], "ads": ads})

        def features(page: Page) -> Any:
            entities = {key: [row[key] for row in page] for key in page[0]}
            return theirs({"feature_service": "click_features", "entities": entities})

        name, reply = "click_probability", features(held[0])
        stored = reply["results"][reply["metadata"]["feature_names"].index(name)]["values"]
        assert_same({name: [ad[name] for ad in score(held[0])["ads"]]}, {name: stored}, [name])
        return compare("HTTP, worker paused", score, features, fresh, held, their_calls=8)


def measure(folder: Path, base: int, live: int, rate: float) -> Iterator[dict[str, Any]]:
    path = folder / "events.jsonl"
    write_events(Market(base + live, seed=100), path)
    with ExitStack() as stack, path.open("rb") as file:
        broker, redis = stack.enter_context(running_broker()), stack.enter_context(running_redis())
        topic = broker.create_topic()
        project = kafka_project(folder / "ours", broker, topic)
        produce(broker.bootstrap_servers, topic, islice(file, base))
        coming = [row for row in map(json.loads, islice(file, 50_000)) if "query" in row]
        fresh = {size: pages(coming, size, seed=size) for size in PLANS}
        held = {size: list(islice(fresh[size], plan[0])) for size, plan in PLANS.items()}
        worker = *CLICKLOOM, "-C", project.folder, "worker"
        store = FeatureStore(str(project.folder))
        online = {"type": "redis", "connection_string": redis}
        stock = stock_store(folder / "stock", store, online_store=online)
        ours, theirs = lookup(store), lookup(stock)
        with running(*worker) as process:
            wait_for(lambda: sum(astuple(project.manifest().tallies)) >= base)
            clickloom(project.folder, "train")
            with paused(process):
                fill_redis(stock, store, held[20] + held[200], project.manifest().newest_us)
                for page in held[20][:20] + held[200][:1]:
                    expected = theirs(page)
                    assert_same(ours(page), expected, expected.keys() - page[0].keys())
                yield compare_servers(project, stock, fresh[20], held[20])
            with feeding(project, path, rate):
                for size in PLANS:
                    yield compare("worker ingesting", ours, theirs, fresh[size], held[size])
        yield compare("no worker", ours, theirs, fresh[20], held[20], their_calls=5)
        memory = {"CLICKLOOM_COUNTERS__MEMORY": f"{state_bytes(project) // 4096}KiB"}
        with running(*worker, env=os.environ | memory), feeding(project, path, rate):
            yield compare("ingesting, quarter-size table", ours, theirs, fresh[20], held[20])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=400_000, help="counted before the lookups")
    parser.add_argument("--live", type=int, default=400_000, help="impressions that may follow")
    parser.add_argument("--rate", type=float, default=5000, help="events a second meanwhile")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        rows = list(measure(Path(name), options.events, options.live, options.rate))
    print(json.dumps({**vars(options), "results": rows}, default=float))
    print_rows(rows)


if __name__ == "__main__":
    main()
