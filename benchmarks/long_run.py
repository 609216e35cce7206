"""Memory, disk and retraining time over a long simulated run with retention on.

One writer takes the whole run, as a worker would, and a trainer runs in a process of its own at
each measurement. The log is kept for 30 days, and the half-life is short enough that keys fade
within that. Memory is what the writer has resident.
"""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from multiprocessing import get_context
from pathlib import Path
from typing import Any, ClassVar

import psutil

from benchmarks.benchmark import Benchmark, Cases
from benchmarks.timing import Row, clickloom, cpu_s
from clickloom_featurestore.log.reader import END_OF_TIME_US
from clickloom_featurestore.project import Project
from clickloom_workers.pipeline.pipeline import open_pipeline
from clickloom_workers.reading.files import FileSource
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events

START = datetime(2023, 1, 1, tzinfo=UTC)
MEASUREMENTS = 8
SETTINGS = """
retention.log = "30d"
train.window = "30d"
counters.half_life = "3d"
counters.memory = "32MiB"
join.memory = "24MiB"
"""


def simulate(impressions: int, days: int, path: Path) -> None:
    write_events(Market(impressions, seed=100, days=days, start=START), path)


def mebibytes(*folders: Path) -> float:
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum(path.stat().st_blocks for path in paths) / 2048


def measure(project: Project, day: float, writer_s: float) -> Row:
    return {
        "Day": round(day),
        "Writer's memory, MiB": psutil.Process().memory_info().rss / 2**20,
        "Log and checkpoint, MiB": mebibytes(project.log),
        "Stores, MiB": mebibytes(project.counters, project.join_state, project.catalogue),
        "Matrix, MiB": mebibytes(project.matrix),
        "Writer's CPU, s": writer_s,
        "Trainer's CPU, s": clickloom(project.folder, "train").cpu_s,
    }


@dataclass
class LongRun(Benchmark):
    impressions: int = 1_000_000
    days: int = 720
    TRIAL: ClassVar[dict[str, Any]] = {"impressions": 150_000, "days": 80}

    def cases(self) -> Cases:
        return {"retention": self._run}

    def _run(self) -> Iterator[Row]:
        folder = self.new_folder()
        (folder / "clickloom.toml").write_text(SETTINGS)
        project, events = Project.open(folder), folder / "events.jsonl"
        # In another process, so that its memory is not taken for the writer's.
        with ProcessPoolExecutor(1, get_context("spawn")) as apart:
            apart.submit(simulate, self.impressions, self.days, events).result()
        with (
            project.writer_lock(),
            project.scratch() as scratch,
            FileSource([str(events)], project.settings, {}, scratch) as source,
            open_pipeline(project) as pipeline,
        ):
            measured, started_s = 0, cpu_s()
            for batch in source:
                pipeline.process(batch)
                day = (batch.watermark_us / 1e6 - START.timestamp()) / 86_400
                if day >= (measured + 0.999) * self.days / MEASUREMENTS:
                    pipeline.close_windows(END_OF_TIME_US)
                    pipeline.drain()
                    yield measure(project, day, cpu_s() - started_s)
                    measured, started_s = measured + 1, cpu_s()
