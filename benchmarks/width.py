"""Every command and API, on a small and a large input that the pipeline was not tuned on.

    python -m benchmarks width --only cjk evaluate idle --large 300000

Commands run as a user would run them, so start-up counts. The cost of an impression is the
difference between the two sizes, which leaves start-up out.
"""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, ClassVar

import msgspec
import psutil
from confluent_kafka import Producer

from benchmarks import shapes
from benchmarks.benchmark import Benchmark, Cases, Found, Goal, progress
from benchmarks.http_client import posting
from benchmarks.inputs import compile_kernels, is_impression, source_files
from benchmarks.shapes import SHAPES, shaped, simulated
from benchmarks.timing import (
    CLICKLOOM,
    Child,
    Cost,
    Row,
    clickloom,
    milliseconds,
    require_equal,
    started,
)
from benchmarks.topics import counted, fill, kafka_project
from clickloom_featurestore.project import Project
from tests.workers.kafka.registry import StandIn

# They run on a copy of a trained project. OUT is a new path.
_COMMANDS = {
    "help": "--help",
    "status": "status",
    "models": "models list",
    "dead-letters": "dead-letters",
    "lookup": "lookup --query watch --ad-id a1 --user-id u1 --explain",
    "neighbors": "neighbors free",
    "export": "export -o OUT",
    "predict": "export --predict -o OUT",
    "report": "report -o OUT",
    "evaluate": "evaluate",
    "rebuild": "rebuild --embedding",
    "backup": "backup OUT",
    "forget": "forget --user-id u1",
}
_FRAMED = {"avro": ("Avro", shapes.avro), "protobuf": ("Protobuf", shapes.protobuf)}
_TRICKLE_RATE = 10
_CALLS, _PAGE_ADS = 40, 50


def _compiled_at() -> float:
    return max((path.stat().st_mtime for path in source_files("*.nbi")), default=0)


def _require_all(folder: Path, impressions: int) -> None:
    event_counts = Project.open(folder).manifest().event_counts
    require_equal(
        "Counted and rejected", (event_counts.impressions, event_counts.rejected), (impressions, 0)
    )


def _impressions(shape: str, size: int, count: int) -> list[dict[str, Any]]:
    with shaped(shape, size).open("rb") as file:
        return list(map(msgspec.json.decode, islice(filter(is_impression, file), count)))


@dataclass
class Width(Benchmark):
    small: int = 20_000
    large: int = 120_000
    watch_seconds: float = 8.0

    TRIAL: ClassVar = {"large": 30_000, "watch_seconds": 2.0}

    def prepare(self) -> None:
        compile_kernels()
        for shape in SHAPES:
            shaped(shape, self.small), shaped(shape, self.large)

    def cases(self) -> Cases:
        def timed(title: str, run: Callable[..., Cost], *given: str) -> Callable[[], Iterator[Row]]:
            return partial(self._both_sizes, title, partial(run, *given))

        def shown(words: str) -> str:
            return f"`{words.split(' --query')[0].removesuffix(' OUT').removesuffix(' -o')}`"

        return {
            **{key: timed(f"`ingest`, {SHAPES[key][0]}", self._ingest, key) for key in SHAPES},
            "check": timed("`check`", self._check),
            "train": timed("`train`", self._train),
            **{key: timed(shown(words), self._command, words) for key, words in _COMMANDS.items()},
            "restore": timed("`restore`", self._restore),
            "simulate": timed("`simulate`", self._simulate),
            "init": partial(self._once, "init"),
            "demo": partial(self._once, "demo"),
            "kafka": timed("`worker`, JSON", self._worker, "json"),
            **{key: timed(f"`worker`, {_FRAMED[key][0]}", self._worker, key) for key in _FRAMED},
            "trickle": partial(self._at_rest, f"{_TRICKLE_RATE} events a second", _TRICKLE_RATE),
            "idle": partial(self._at_rest, "No events", 0),
            "feast": self._feast,
            "http": self._http,
            "transformer": self._transformer,
        }

    def tables(self, found: Found) -> dict[str, list[Row]]:
        rows = [row for each in found.values() for row in each]
        kinds = {"width": "Command", "calls": "Call", "at-rest": "Traffic"}
        return {region: [row for row in rows if kind in row] for region, kind in kinds.items()}

    def goals(self, found: Found) -> Iterator[Goal]:
        for row in (*found.get("help", ()), *found.get("status", ())):
            slower_s = max(row["Small, s"], row["Large, s"])
            yield Goal(row["Command"], "The clock", 0.5, slower_s, "under", " s")
        if "idle" in found:
            share = max(row["CPU, % of a core"] for row in found["idle"])
            yield Goal("An idle worker", "One core", 2, share, "under", "%")

    def _both_sizes(self, title: str, run: Callable[[int], Cost]) -> Iterator[Row]:
        def warm(size: int) -> Cost:
            compiled_at, cost = _compiled_at(), run(size)
            if compiled_at == _compiled_at():
                return cost
            progress("  kernels were compiled, so again")
            return run(size)

        small, large = warm(self.small), warm(self.large)
        added_us = 1e6 * (large.cpu_s - small.cpu_s) / (self.large - self.small)
        yield {
            "Command": title,
            "Small, s": small.wall_s,
            "Large, s": large.wall_s,
            "Large, CPU s": large.cpu_s,
            "µs of CPU an impression": round(max(added_us, 0.0), 1),
            "Peak MiB": large.peak_mib,
        }

    def _once(self, command: str) -> Iterator[Row]:
        with Child([*CLICKLOOM, command, self.new_folder() / command]) as child:
            cost = child.finish()
        yield {"Command": f"`{command}`", "Small, s": cost.wall_s, "Peak MiB": cost.peak_mib}

    @cached_property
    def _projects(self) -> dict[tuple[str, int], Path]:
        """What earlier cases have left, by the shape of their input or as "trained"."""
        return {}

    def _project(self, kind: str, size: int) -> Path:
        if (kind, size) not in self._projects:
            self._train(size) if kind == "trained" else self._ingest(kind, size)
        return self._projects[kind, size]

    def _copy(self, kind: str, size: int) -> Path:
        return shutil.copytree(self._project(kind, size), self.new_folder() / "project")

    def _ingest(self, shape: str, size: int) -> Cost:
        folder = self._projects[shape, size] = self.new_folder()
        cost = clickloom(folder, "ingest", shaped(shape, size))
        _require_all(folder, size)
        return cost

    def _train(self, size: int) -> Cost:
        folder = self._projects["trained", size] = self._copy("json", size)
        return clickloom(folder, "train")

    def _command(self, words: str, size: int) -> Cost:
        folder = self._copy("trained", size)
        cost = clickloom(folder, *(folder / "out" if w == "OUT" else w for w in words.split()))
        shutil.rmtree(folder)
        return cost

    def _check(self, size: int) -> Cost:
        return clickloom(self.new_folder(), "check", shaped("json", size))

    def _restore(self, size: int) -> Cost:
        backup, folder = self.new_folder(), self.new_folder()
        clickloom(self._project("trained", size), "backup", backup)
        cost = clickloom(folder, "restore", backup)
        _require_all(folder, size)
        return cost

    def _simulate(self, size: int) -> Cost:
        folder = self.new_folder()
        return clickloom(folder, "simulate", "--impressions", size, "-o", folder / "events.jsonl")

    def _worker(self, format: str, size: int) -> Cost:
        messages, settings = shaped("json", size).read_bytes().splitlines(), ""
        if format in _FRAMED:
            registry, (schema, encode) = StandIn(), _FRAMED[format][1]()
            self.resources.callback(registry.shutdown)
            header = registry.register(format.upper(), schema)
            messages = [header + encode(msgspec.json.decode(line)) for line in messages]
            settings = f'schema_registry.url = "{registry.url}"'
        fill(self.broker, topic := self.broker.create_topic(), messages)
        folder = kafka_project(self.new_folder(), self.broker, topic, settings).folder
        cost = clickloom(folder, "worker", "--until-caught-up")
        _require_all(folder, size)
        return cost

    @contextmanager
    def _live_worker(self, size: int) -> Iterator[tuple[Child, Project, Callable[[], None]]]:
        """It has counted a first event. Also gives what sends another, stamped now."""
        topic = self.broker.create_topic()
        producer = Producer({"bootstrap.servers": self.broker.bootstrap_servers})
        project = kafka_project(self._copy("trained", size), self.broker, topic)
        coming, before = iter(_impressions("json", size, 5000)), counted(project)

        def send() -> None:
            event, now = next(coming), datetime.now(UTC).isoformat()
            fresh = {name: f"live-{event[name]}" for name in ("impression_id", "request_id")}
            producer.produce(topic, json.dumps(event | fresh | {"timestamp": now}))
            producer.flush()

        with started(project.folder, "worker") as worker:
            send()
            worker.wait_for(lambda: counted(project) > before, 120)
            time.sleep(2)  # the jump to today closes every window
            yield worker, project, send
            worker.stop()

    def _at_rest(self, title: str, rate: float) -> Iterator[Row]:
        for size in (self.small, self.large):
            with self._live_worker(size) as (worker, project, send):
                process, before = psutil.Process(worker.process.pid), counted(project)
                sent_s, delays_s, started_s = [], [], time.monotonic()
                process.cpu_percent()
                while (now_s := time.monotonic() - started_s) < self.watch_seconds:
                    if len(sent_s) < now_s * rate:
                        send()
                        sent_s.append(now_s)
                    committed = sent_s[len(delays_s) : counted(project) - before]
                    delays_s += (now_s - at_s for at_s in committed)
                    time.sleep(0.01 if rate else 0.5)
                row = {"Traffic": title, "Logged": size, "CPU, % of a core": process.cpu_percent()}
            if rate:
                row |= {"To a commit, median s": median(delays_s), "Longest s": max(delays_s)}
            yield row

    def _calls(self, title: str, small: list[float], large: list[float]) -> Row:
        """The first call is left out."""
        medians = {"Small, ms": median(small[1:]), "Large, ms": median(large[1:])}
        return {"Call": title, **medians, "Large, slowest ms": max(large[1:])}

    def _pages(self, shape: str, size: int) -> list[list[dict[str, Any]]]:
        """The ads of a page share its first row's query and user."""
        rows = _impressions(shape, size, _CALLS * _PAGE_ADS)
        pages = (rows[first : first + _PAGE_ADS] for first in range(0, len(rows), _PAGE_ADS))
        return [
            [row | {key: page[0][key] for key in ("query", "user_id")} for row in page]
            for page in pages
        ]

    def _feast(self) -> Iterator[Row]:
        from feast import FeatureStore

        from clickloom_workers.jobs.init import init_project

        def times(size: int) -> dict[str, list[float]]:
            store = FeatureStore(str(init_project(self._copy("trained", size)).folder))
            service = store.get_feature_service("click_features")
            keys = ["user_id", "query", "ad_id"]
            pages = [
                [{key: row[key] or "" for key in keys} for row in page]
                for page in self._pages("json", size)
            ]
            rows = simulated(size).select(*keys, event_timestamp="timestamp")
            rows = rows.fill_null("").sample(10_000, seed=0).to_pandas()

            def online(page: list) -> object:
                return store.get_online_features(service, page).to_dict()

            def historical(count: int) -> object:
                return store.get_historical_features(rows.head(count), service).to_df()

            return {
                "Feast online with no worker, 1 ad": milliseconds(online, (p[:1] for p in pages)),
                "Feast online with no worker, 50 ads": milliseconds(online, pages),
                "Feast historical, 10 rows": milliseconds(historical, [10] * 2),
                "Feast historical, 10,000 rows": milliseconds(historical, [10, 10_000]),
            }

        small, large = times(self.small), times(self.large)
        yield from (self._calls(title, small[title], large[title]) for title in small)

    def _http(self) -> Iterator[Row]:
        def times(size: int) -> dict[str, list[float]]:
            def bodies(shape: str, *fields: str, **more: bool) -> list[dict[str, Any]]:
                return [
                    {"query": page[0]["query"], "ads": [{f: r[f] for f in fields} for r in page]}
                    | more
                    for page in self._pages(shape, size)
                ]

            requests = {
                "50 known ads": bodies("json", "ad_id"),
                "50 ads, explained": bodies("json", "ad_id", features=True, explain=True),
                "50 new ads, long text": bodies("long", "title", "description"),
                "50 new ads, CJK text": bodies("cjk", "title", "description"),
            }
            command = [*CLICKLOOM, "-C", self._project("trained", size), "serve"]
            with posting(command, "/score") as post:
                return {title: milliseconds(post, each) for title, each in requests.items()}

        small, large = times(self.small), times(self.large)
        yield from (self._calls(f"`serve`, {each}", small[each], large[each]) for each in small)

    def _transformer(self) -> Iterator[Row]:
        from clickloom_models.embedding.transformer import EmbeddingTransformer

        def fit(size: int) -> object:
            rows = simulated(size)
            texts, clicked = rows["query", "title", "description"], rows["click_timestamp"]
            return EmbeddingTransformer().fit_transform(texts, clicked.is_not_null().to_numpy())

        simulated(self.large)
        first, small, large = milliseconds(fit, [self.small, self.small, self.large])
        yield self._calls("`EmbeddingTransformer.fit_transform`", [first, small], [first, large])
