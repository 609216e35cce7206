"""Online lookups and HTTP scoring, beside stock Feast on Redis, through `to_dict()`.

Both serve all of `click_features`. Redis holds only the keys that it is asked for, ready made, and
nothing writes to it. clickloom computes every value, the prediction too, and never sees a request
twice. The two take turns, so that both meet the same load from the worker.
"""

import gc
import json
import random
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from feast import FeatureStore

from benchmarks.benchmark import Benchmark, Cases, Found, Goal, progress
from benchmarks.feast_peer import assert_same, stock_store
from benchmarks.http_client import posting
from benchmarks.inputs import compile_kernels, events, lines_of
from benchmarks.key_counts import key_counts
from benchmarks.timing import (
    CLICKLOOM,
    BenchmarkError,
    Child,
    Row,
    clickloom,
    milliseconds,
    started,
)
from benchmarks.topics import counted, feed_from, fill, kafka_project
from clickloom_featurestore.project import Project
from clickloom_workers.jobs.init import init_project
from infra.redis_server import running_redis

Page = list[dict[str, str]]
_HTTP = "HTTP, worker paused"
_INGESTING, _TARGETS = "Worker ingesting", {20: 20, 200: 50}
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


@contextmanager
def feeding(project: Project, worker: Child, parts: list[Path], rate: float) -> Iterator[None]:
    """Carry on from where the log has got to."""
    kafka, first = project.settings.kafka, counted(project)
    arguments = kafka.bootstrap_servers, kafka.impressions_topic, parts, first, rate
    process = get_context("spawn").Process(target=feed_from, args=arguments, daemon=True)
    process.start()
    try:
        worker.wait_for(lambda: counted(project) > first + rate, 120)
        started_s, before = time.monotonic(), counted(project)
        yield
        if not process.is_alive():
            raise BenchmarkError("The events ran out. Give more with --live, or lower --rate.")
        taken = (counted(project) - before) / (time.monotonic() - started_s)
        progress(f"  the worker took {taken:,.0f} events a second")
    finally:
        process.kill()
        process.join()


@contextmanager
def paused(worker: Child) -> Iterator[None]:
    """An idle worker goes on closing windows and training, which would move the similarities."""
    worker.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        worker.process.send_signal(signal.SIGCONT)


@dataclass
class Serving(Benchmark):
    logged: int = 400_000  # impressions counted before the lookups
    live: int = 400_000  # impressions that may follow
    rate: float = 5000.0  # events a second meanwhile
    rounds: int = 20

    TRIAL: ClassVar = {"logged": 20_000, "live": 180_000, "rate": 200.0, "rounds": 1}

    def prepare(self) -> None:
        compile_kernels()
        events(self.logged + self.live)
        key_counts(self.logged + self.live, self.logged)

    def cases(self) -> Cases:
        return {"lookups": self._lookups}

    def goals(self, found: Found) -> Iterator[Goal]:
        for row in found.get("lookups", ()):
            if row["Case"] == _INGESTING:
                work = f"Online lookup of {row['Ads']} ads, median"
                yield Goal(work, "Feast on Redis", _TARGETS[row["Ads"]], row["Ratio, median"])
                if row["Ads"] == 20:
                    yield Goal(
                        "Online lookup of 20 ads, p99", "Feast on Redis", 10, row["Ratio, p99"]
                    )
            elif row["Case"] == _HTTP:
                yield Goal("`serve` of 20 ads", "`feast serve` on Redis", 10, row["Ratio, median"])

    def _lookups(self) -> Iterator[Row]:
        self.prepare()
        parts, topic = events(self.logged + self.live), self.broker.create_topic()
        project = init_project(kafka_project(self.new_folder(), self.broker, topic).folder)
        logged = fill(self.broker, topic, lines_of(parts, self.logged))
        later = map(json.loads, islice(lines_of(parts), logged, logged + 50_000))
        coming = [row for row in later if "query" in row]
        fresh = {size: pages(coming, size, seed=size) for size in PLANS}
        held = {size: list(islice(fresh[size], plan[0])) for size, plan in PLANS.items()}
        store, redis = FeatureStore(str(project.folder)), running_redis()
        online = {"type": "redis", "connection_string": self.resources.enter_context(redis)}
        stock = stock_store(self.new_folder(), store, online_store=online)
        ours, theirs = lookup(store), lookup(stock)
        with started(project.folder, "worker") as worker:
            worker.wait_for(lambda: counted(project) >= logged)
            clickloom(project.folder, "train")
            with paused(worker):
                fill_redis(stock, store, held[20] + held[200], project.manifest().newest_us)
                for page in held[20][:20] + held[200][:1]:
                    expected = theirs(page)
                    assert_same(ours(page), expected, expected.keys() - page[0].keys())
                over_http = self._compare_servers(project, stock, fresh[20], held[20])
            with feeding(project, worker, parts, self.rate):
                rows = [self._compare(_INGESTING, ours, theirs, fresh[n], held[n]) for n in PLANS]
            worker.stop()
        yield from (*rows, over_http)
        yield self._compare("No worker, so RocksDB alone", ours, theirs, fresh[20], held[20], 5)
        state_kib = key_counts(self.logged + self.live, self.logged).table_bytes // 1024
        memory = {"CLICKLOOM_COUNTERS__MEMORY": f"{state_kib // 4}KiB"}
        with (
            started(project.folder, "worker", **memory) as worker,
            feeding(project, worker, parts, self.rate),
        ):
            case = f"{_INGESTING}, with a table a quarter of the state"
            row = self._compare(case, ours, theirs, fresh[20], held[20])
        yield row

    def _compare(
        self,
        case: str,
        ours: Callable[[Page], object],
        theirs: Callable[[Page], object],
        fresh: Iterator[Page],
        held: list[Page],
        their_calls: int | None = None,
    ) -> Row:
        size, again = len(held[0]), cycle(held)
        progress(f"  {case}, {size} ads")
        _, calls, our_calls = PLANS[size]
        turns = [list(islice(fresh, our_calls)) for _ in range(self.rounds + 1)]
        mine, other = [], []
        gc.collect()
        gc.freeze()  # or both sides would pay for walking the benchmark's own data
        for turn in turns:
            mine.append(milliseconds(ours, turn))
            other.append(milliseconds(theirs, list(islice(again, their_calls or calls))))
        (p50, p99), (their_p50, their_p99) = (np.percentile(t[1:], [50, 99]) for t in (mine, other))
        return {
            "Case": case,
            "Ads": size,
            "Median": p50,
            "p99": p99,
            "Feast's median": their_p50,
            "Feast's p99": their_p99,
            "Ratio, median": their_p50 / p50,
            "Ratio, p99": their_p99 / p99,
        }

    def _compare_servers(
        self, project: Project, stock: FeatureStore, fresh: Iterator[Page], held: list[Page]
    ) -> Row:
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
            return self._compare(_HTTP, score, features, fresh, held, 8)
