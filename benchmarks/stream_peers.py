"""Running a stream processor on the start of a log, and checking its counters against ours."""

import json
import shutil
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.inputs import cached, code_version, is_impression, lines_of, write_lines
from benchmarks.key_counts import AGE_BANDS
from benchmarks.timing import PEER_PYTHON, PEER_SOURCES, PEERS, BenchmarkError, Child, clickloom
from benchmarks.topics import fill
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.loading import make_settings
from clickloom_featurestore.storage.keys import as_text
from infra.broker import Broker

_PROBES = 100
_STATISTICS = ("impressions", "clicks", "expected_clicks")
_JAVA = (
    "java",
    "-Xms4g",
    "-Xmx4g",
    "-XX:+UseParallelGC",
    "-XX:+AlwaysPreTouch",
    "-cp",
    PEERS / "jars/*",
)
_FAUST_WORKER = ("-L", "uvloop", "worker", "--without-web", "-l", "error")
_QUIET = "-Dorg.slf4j.simpleLogger.defaultLogLevel=error"


class Peer(NamedTuple):
    title: str
    command: tuple[object, ...]
    joins: bool = False


STREAMS = Peer(
    "Kafka Streams, join and counters",
    (*_JAVA, _QUIET, PEER_SOURCES / "StreamsCounters.java"),
    True,
)
QUIX = Peer("Quix Streams, counters alone", (PEER_PYTHON, PEER_SOURCES / "quix_counters.py"))
FAUST = Peer(
    "Faust, counters alone",
    (PEER_PYTHON, PEER_SOURCES / "faust_counters.py", *_FAUST_WORKER),
)


def our_counts(parts: list[Path], impressions: int) -> dict[str, Any]:
    """Some of these impressions, and [probe][family][statistic] from `ingest` with no decay."""

    def make(folder: Path) -> None:
        (home := folder / "project").mkdir()
        families = make_settings({}).families
        plain = "".join(f"{name} = {json.dumps(each.fields)}\n" for name, each in families.items())
        (home / "clickloom.toml").write_text(
            f'counters.half_life = "none"\n[counters.families]\n{plain}'
        )
        clickloom(home, "ingest", write_lines(lines_of(parts, impressions), home / "events.jsonl"))
        shown = filter(is_impression, lines_of(parts, impressions))
        probes = list(map(json.loads, islice(shown, 0, None, impressions // _PROBES)))
        fields = {
            field.removesuffix("_band") for each in families.values() for field in each.fields
        }
        columns = {field: [as_text(probe[field]) for probe in probes] for field in fields}
        found = OnlineReader(Project.open(home)).read(columns)
        rows = [[found.names.index(f"{name}_{each}") for each in _STATISTICS] for name in families]
        counts = np.nan_to_num(found.values[rows]).transpose(2, 0, 1).tolist()
        (folder / "counts.json").write_text(json.dumps({"probes": probes, "counts": counts}))
        shutil.rmtree(home)

    folder = cached(f"counts-{parts[0].parent.name[:-1]}-{impressions}", make, code_version())
    return json.loads((folder / "counts.json").read_text())


def require_agreement(peer: Peer, by_slot: list, ours: list) -> None:
    """The peer's first family has no fields, and gives each slot's click rate."""
    counts = np.array(by_slot, np.float64)
    everything, shown, clicked = counts[0, 0], counts[:, 1:, :, 0], counts[:, 1:, :, 1]
    rates = everything[:, 1] / np.maximum(everything[:, 0], 1)
    theirs = np.stack([shown.sum(axis=2), clicked.sum(axis=2), shown @ rates], axis=2)
    compared = slice(None if peer.joins else 1)
    if wrong := np.sum(~np.isclose(theirs, ours, rtol=1e-6, atol=0)[..., compared]):
        raise BenchmarkError(f"{peer.title}: {wrong} of the probed values differ from ours.")


def peer_cpu_s(
    peer: Peer, broker: Broker, parts: list[Path], impressions: int, folder: Path
) -> float:
    settings, ours, topic = make_settings({}), our_counts(parts, impressions), broker.create_topic()
    lines = chain(lines_of(parts, impressions), [b'{"type":"end"}'])
    job = {
        "warm_up": fill(broker, topic, lines, key=b"k") // 4,
        "servers": broker.bootstrap_servers,
        "topic": topic,
        "folder": str(folder / "state"),
        "answer": str(folder / "answer.json"),
        "families": [(), *(family.fields for family in settings.families.values())],
        "positions": settings.counters.positions,
        "age_bands": AGE_BANDS,
        "window_ms": settings.join.window.us // 1000,
        "probes": ours["probes"],
    }
    (folder / "job.json").write_text(json.dumps(job))
    with Child(peer.command, PEER_JOB=str(folder / "job.json")) as child:
        child.finish()
    answer = json.loads((folder / "answer.json").read_text())
    require_agreement(peer, answer["counts"], ours["counts"])
    shutil.rmtree(folder)
    return answer["cpu_s"]
