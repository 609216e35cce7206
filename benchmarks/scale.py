"""How costs grow with the log, what a small table costs, and what a restart costs.

`ingest` reads zstd files of 100,000 impressions each. `train` and `export` then run on its state.
"""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import log
from pathlib import Path
from typing import ClassVar

import polars as pl

from benchmarks.benchmark import Benchmark, Cases, Found, Goal, progress
from benchmarks.inputs import PART_IMPRESSIONS, compile_kernels, events, lines_of
from benchmarks.key_counts import key_counts
from benchmarks.timing import BenchmarkError, Cost, Row, clickloom, require_equal, started
from benchmarks.topics import counted, fill, kafka_project
from clickloom_featurestore.project import Project

PAPER_IMPRESSIONS = 985_000_000
_CPU, _CLOCK = "µs of CPU an impression", "µs by the clock"
_STATE, _RATE = "All state, bytes an impression", "Impressions a second"
_RESTARTS = 2


def _bytes(folder: Path) -> int:
    """A file with several links counts once."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_blocks * 512 for file in files}.values())


def _by(column: str, found: Found, case: str) -> dict[str, Row]:
    return {row[column]: row for row in found.get(case, ()) if column in row}


def _projected(small: Row, large: Row, column: str, unit: float) -> tuple[float, float]:
    """For the paper's log: at the large run's cost, and if the cost goes on growing as it has."""
    sizes = small["Impressions"], large["Impressions"]
    power = log(large[column] / small[column]) / log(sizes[1] / sizes[0])
    flat = large[column] * PAPER_IMPRESSIONS / unit
    return flat, flat * (PAPER_IMPRESSIONS / sizes[1]) ** max(power, 0)


@dataclass
class Scale(Benchmark):
    small: int = 3_000_000
    large: int = 30_000_000
    later: int = 600_000  # impressions that follow the large log through Kafka, for the restarts
    spill: int = 1_000_000  # impressions for the table of a quarter of the state

    TRIAL: ClassVar = {"small": 20_000, "large": 100_000, "later": 6000, "spill": 20_000}

    def __post_init__(self) -> None:
        if self.large % PART_IMPRESSIONS:
            raise BenchmarkError(f"--large must be a multiple of {PART_IMPRESSIONS:,}.")

    def prepare(self) -> None:
        compile_kernels()
        for market, first in (
            (self.small, self.small),
            (self.large + self.later, self.large),
            (self.spill, self.spill),
        ):
            events(market), key_counts(market, first)

    def cases(self) -> Cases:
        return {
            "spill": self._spill,
            "small": partial(self._commands, self.small, self.small),
            "large": partial(self._commands, self.large + self.later, self.large),
            "restart": self._restart,
        }

    def tables(self, found: Found) -> dict[str, list[Row]]:
        rows = [*found.get("small", ()), *found.get("large", ())]
        paper = {
            f"{command}, hours": _projected(small, large, _CLOCK, 3.6e9)
            for command, small, large in self._pairs(found)
        }
        if len(disk := [row for row in rows if _STATE in row]) == 2:
            paper["Disk, GB"] = _projected(*disk, _STATE, 1e9)
        return {
            "scale": [row for row in rows if "Command" in row],
            "disk": disk,
            "spill": found.get("spill", []),
            "restart": found.get("restart", []),
            "paper": [
                {"For 985 million": what, "At the large run's cost": flat, "If it grows on": grown}
                for what, (flat, grown) in paper.items()
            ],
        }

    def goals(self, found: Found) -> Iterator[Goal]:
        for command, small, large in self._pairs(found):
            work, growth = (
                f"{command} of the large log, CPU an impression",
                large[_CPU] / small[_CPU],
            )
            yield Goal(work, "The small log", 1.5, growth, "under")
        if len(spill := found.get("spill", ())) == 2:
            work = "`ingest` with counters four times the table"
            yield Goal(work, "A table that holds them", 0.5, spill[1][_RATE] / spill[0][_RATE])

    @staticmethod
    def _pairs(found: Found) -> list[tuple[str, Row, Row]]:
        small, large = _by("Command", found, "small"), _by("Command", found, "large")
        return [(command, small[command], large[command]) for command in small if command in large]

    @cached_property
    def _projects(self) -> dict[int, Project]:
        return {}

    def _ingest(self, market: int, size: int, **environment: str) -> Cost:
        compile_kernels()
        parts, folder = events(market)[: -(-size // PART_IMPRESSIONS)], self.new_folder()
        folder.joinpath("clickloom.toml").touch()
        project = self._projects[size] = Project.open(folder)
        with started(folder, "ingest", *parts, **environment) as job:
            for done in range(size // 10, size, max(size // 10, 1_000_000))[1:]:
                job.wait_for(lambda done=done: counted(project) >= done, 3600)
                progress(f"  {counted(project):,} events")
            cost = job.finish()
        require_equal("Impressions", project.manifest().event_counts.impressions, size)
        return cost

    def _commands(self, market: int, size: int) -> Iterator[Row]:
        def row(command: str, cost: Cost) -> Row:
            each = {_CPU: 1e6 * cost.cpu_s / size, _CLOCK: 1e6 * cost.wall_s / size}
            whole = {"Seconds": cost.wall_s, "Peak MiB": cost.peak_mib}
            return {"Command": f"`{command}`", "Impressions": size, **each, **whole}

        cost, keys = self._ingest(market, size), key_counts(market, size).keys
        project = self._projects[size]
        yield row("ingest", cost) | {"Longest stall, s": cost.stall_s}
        yield {
            "Impressions": size,
            "Counter keys": int(float(f"{keys:.3g}")),
            "Counters, bytes a key": _bytes(project.counters) / keys,
            "Log, bytes an impression": _bytes(project.log) / size,
            _STATE: _bytes(project.state) / size,
        }
        yield row("train", clickloom(project.folder, "train"))
        cost = clickloom(project.folder, "export", "-o", out := project.folder / "rows.parquet")
        require_equal("Exported rows", pl.scan_parquet(out).select(pl.len()).collect().item(), size)
        out.unlink()
        yield row("export", cost)

    def _spill(self) -> Iterator[Row]:
        state = key_counts(self.spill, self.spill).table_bytes
        for table in (2 * state, state // 4):
            memory = {"CLICKLOOM_COUNTERS__MEMORY": f"{table >> 10}KiB"}
            cost = self._ingest(self.spill, self.spill, **memory)
            shutil.rmtree(self._projects.pop(self.spill).folder)
            yield {
                "Impressions": self.spill,
                "Counters, MiB": state / 2**20,
                "Table, MiB": table / 2**20,
                _RATE: self.spill / cost.wall_s,
                _CPU: 1e6 * cost.cpu_s / self.spill,
                "Peak MiB": cost.peak_mib,
            }

    def _restart(self) -> Iterator[Row]:
        """A worker takes a share of the later events and is killed; then the next is timed."""
        if self.large not in self._projects:
            self._ingest(self.large + self.later, self.large)
        topic = self.broker.create_topic()
        project = kafka_project(self._projects[self.large].folder, self.broker, topic)
        later = list(lines_of(events(self.large + self.later)[self.large // PART_IMPRESSIONS :]))
        share = -(-len(later) // (_RESTARTS + 1))
        for kills, first in enumerate(range(0, len(later), share)):
            before = counted(project)
            goal = before + fill(self.broker, topic, later[first : first + share])
            with started(project.folder, "worker") as worker:
                waited_s = worker.wait_for(lambda before=before: counted(project) > before, 600)
                worker.wait_for(lambda goal=goal: counted(project) >= goal, 600)
                if kills < _RESTARTS:
                    worker.process.kill()
            after = f"`kill -9`, number {kills}" if kills else "A clean stop"
            yield {"After": after, "Events counted": before, "To its first commit, s": waited_s}
        event_counts = project.manifest().event_counts
        found = event_counts.impressions, event_counts.duplicates
        require_equal("Impressions and duplicates", found, (self.large + self.later, 0))
