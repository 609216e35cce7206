"""The worker and `ingest` of this tree beside those of an earlier commit, run in turn.

python -m benchmarks.against COMMIT [--impressions N] [--runs N] [--only CASE ...]
"""

import argparse
import io
import os
import shutil
import subprocess
import tarfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import msgspec

from benchmarks import shapes
from benchmarks.benchmark import Benchmark, progress
from benchmarks.inputs import CACHE
from benchmarks.timing import Cost, clickloom, print_rows, require_equal
from benchmarks.topics import fill, kafka_project
from tests.workers.kafka.registry import StandIn

_ROOT = Path(__file__).parent.parent
_TOPICS = {"json": None, "avro": shapes.avro, "protobuf": shapes.protobuf}
_FILES = {f"ingest-{shape}": shape for shape in ("json", "pages", "csv", "parquet")}


def _tree_of(commit: str) -> Path:
    if not (tree := CACHE / f"tree-{commit}").exists():
        archive = subprocess.check_output(["git", "-C", _ROOT, "archive", commit])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(tree)
    return tree


def _runner(benchmark: Benchmark, case: str, size: int) -> Callable[[Path], Cost]:
    words: list[object] = ["worker", "--until-caught-up"]
    settings = ""
    if case in _FILES:
        words = ["ingest", shapes.shaped(_FILES[case], size)]
    else:
        messages = shapes.shaped("json", size).read_bytes().splitlines()
        if format := _TOPICS[case]:
            registry, (schema, encode) = StandIn(), format()
            benchmark.resources.callback(registry.shutdown)
            header = registry.register(case.upper(), schema)
            messages = [header + encode(msgspec.json.decode(line)) for line in messages]
            settings = f'schema_registry.url = "{registry.url}"'
        fill(benchmark.broker, topic := benchmark.broker.create_topic(), messages)

    def run(tree: Path) -> Cost:
        folder = benchmark.new_folder()
        if case in _TOPICS:
            kafka_project(folder, benchmark.broker, topic, settings)
        packages = (str(tree / name) for name in ("workers", "featurestore", "models"))
        cost = clickloom(folder, *words, PYTHONPATH=os.pathsep.join(packages))
        manifest = msgspec.json.decode((folder / "state/log/manifest.json").read_bytes())
        require_equal("Counted", manifest["tallies"]["impressions"], size)
        shutil.rmtree(folder)
        return cost

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--impressions", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[*_TOPICS, *_FILES], metavar="CASE")
    options, benchmark, rows = parser.parse_args(), Benchmark(), []
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    trees = _tree_of(options.commit), _ROOT
    with benchmark.resources:
        for case in options.only:
            progress(case)
            run = _runner(benchmark, case, options.impressions)
            # The first turn compiles the kernels.
            _, *turns = (list(map(run, trees)) for _ in range(1 + options.runs))
            row: dict[str, object] = {"Case": case}
            for title, name in (("Seconds", "wall_s"), ("CPU seconds", "cpu_s")):
                then, now = (median(getattr(turn[at], name) for turn in turns) for at in (0, 1))
                row |= {f"{title} then": then, f"{title} now": now, f"{title} ratio": now / then}
            rows.append(row)
    print_rows(rows)


if __name__ == "__main__":
    main()
