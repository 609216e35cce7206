"""Memory, disk and retraining time over a long simulated run with retention on.

    python benchmarks/long_run.py [--impressions N] [--days D] [--keep-all]

One writer takes the whole run, as a worker would, and a trainer runs in a process of its own after
each period. The log is kept for one period of 30 days, and the half-life is short enough that keys
fade within it. Memory is what the writer has resident at the end of a period.
"""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from timing import clickloom, print_rows

from clickloom_featurestore.log.manifest import MANIFEST
from clickloom_featurestore.log.reader import END_OF_TIME_US
from clickloom_featurestore.project import Project
from clickloom_workers.pipeline import open_pipeline
from clickloom_workers.reading.files import FileSource
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from clickloom_workers.simulator.traffic import START

PERIOD_DAYS = 30
SETTINGS = """
retention.log = "{retention}"
train.window = "{period}d"
counters.half_life = "{half_life}d"
counters.memory = "32MiB"
join.memory = "24MiB"
"""


def simulate(impressions: int, days: int, path: Path) -> None:
    write_events(Market(impressions, seed=1, days=days), path)


def mebibytes(*folders: Path) -> float:
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum(path.stat().st_blocks for path in paths) / 2048


def measure(project: Project, day: float, writer_s: float) -> dict:
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "day": round(day),
        "impressions": project.manifest().tallies.impressions,
        "writer MiB": resident_pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "log and base MiB": mebibytes(project.log),
        "stores MiB": mebibytes(project.counters, project.ledger, project.catalogue),
        "matrix MiB": mebibytes(project.matrix),
        "manifest KiB": (project.log / MANIFEST).stat().st_size / 1024,
        "writer CPU s": writer_s,
        "train CPU s": clickloom(project.folder, "train").cpu_s,
    }


def run(project: Project, events: Path, period_days: float) -> list[dict]:
    rows: list[dict] = []
    with (
        project.writer_lock(),
        project.scratch() as scratch,
        FileSource([str(events)], project.settings, {}, scratch) as source,
        open_pipeline(project) as pipeline,
    ):
        started_s = time.process_time()
        for batch in source:
            pipeline.process(batch)
            day = (batch.watermark_us / 1e6 - START.timestamp()) / 86_400
            if day >= (len(rows) + 0.999) * period_days:
                pipeline.close_windows(END_OF_TIME_US)
                pipeline.drain()
                rows.append(measure(project, day, time.process_time() - started_s))
                started_s = time.process_time()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=500_000)
    parser.add_argument("--days", type=int, default=300)
    parser.add_argument("--keep-all", action="store_true", help="turn retention off, to compare")
    options = parser.parse_args()
    period = PERIOD_DAYS
    with TemporaryDirectory() as name:
        folder = Path(name)
        retention = "none" if options.keep_all else f"{period}d"
        settings = SETTINGS.format(retention=retention, period=period, half_life=period / 10)
        (folder / "clickloom.toml").write_text(settings)
        events = folder / "events.jsonl"
        # In another process, so that its memory is not taken for the writer's.
        with ProcessPoolExecutor(1, get_context("spawn")) as apart:
            apart.submit(simulate, options.impressions, options.days, events).result()
        print_rows(run(Project.open(folder), events, period))


if __name__ == "__main__":
    main()
