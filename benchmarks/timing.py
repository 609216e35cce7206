"""Timing a command, and showing a result."""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

ROOT = Path(__file__).resolve().parents[1]
PEERS = ROOT / ".cache/peers"  # `make peers`
PEER_PYTHON = PEERS / "bin/python"
PEER_SOURCES = ROOT / "benchmarks/peers"
CLICKLOOM = (sys.executable, "-m", "clickloom_workers")
_SAMPLE_S = 0.05

Row = dict[str, Any]


class BenchmarkError(Exception):
    """A contestant failed, or its results are wrong."""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float = 0  # private and shared memory; not cached pages of files, nor a child process
    stall_s: float = 0  # the longest time from one commit to the next


class Child:
    """A process and what it costs. Leaving the block ends it."""

    def __init__(
        self, command: Sequence[object], manifest: Path | None = None, **environment: str
    ) -> None:
        self._manifest, self._commits_s, self._peak_kib = manifest, set[float](), 0
        self._started_s, self._started_at = time.perf_counter(), time.time()
        self.process = subprocess.Popen(
            list(map(str, command)), env=os.environ | environment, stdout=subprocess.DEVNULL
        )
        self._ended = threading.Event()
        threading.Thread(target=self._await_end, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        self.process.kill()
        self.process.wait()

    def wait_for(self, condition: Callable[[], object], seconds: float = 1800) -> float:
        """Returns the time since it was started."""
        deadline = time.monotonic() + seconds
        while not condition():
            if (not self._sample() and not condition()) or time.monotonic() > deadline:
                raise BenchmarkError(f"{self.process.args} ended or hung with work left.")
        return time.perf_counter() - self._started_s

    def finish(self) -> Cost:
        while self._sample():
            pass
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        if status:
            raise BenchmarkError(f"{self.process.args} exited with {self.process.returncode}.")
        commits_s = sorted(at for at in self._commits_s if at > self._started_at)
        return Cost(
            time.perf_counter() - self._started_s,
            usage.ru_utime + usage.ru_stime,
            self._peak_kib / 1024,
            max((later - earlier for earlier, later in pairwise(commits_s)), default=0),
        )

    def stop(self) -> Cost:
        self.process.terminate()
        return self.finish()

    def _sample(self) -> bool:
        """False once it has ended. wait4's own peak would include this process's."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        resident_kib = sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))
        self._peak_kib = max(self._peak_kib, resident_kib)
        if self._manifest and self._manifest.exists():
            self._commits_s.add(self._manifest.stat().st_mtime)
        return not self._ended.wait(_SAMPLE_S)

    def _await_end(self) -> None:
        """Leave the process unreaped, so that `finish` can have its CPU time."""
        with suppress(ChildProcessError):  # leaving the block has reaped it
            os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)
        self._ended.set()


def started(folder: Path, *arguments: object, **environment: str) -> Child:
    """Start a command on a project, which has the default settings if it is new."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "clickloom.toml").touch()
    manifest = folder / "state/log/manifest.json"
    return Child([*CLICKLOOM, "-C", folder, *arguments], manifest, **environment)


def clickloom(folder: Path, *arguments: object, **environment: str) -> Cost:
    """Run a command to its end. Start-up counts."""
    with started(folder, *arguments, **environment) as child:
        return child.finish()


def run_peer(script: str, *arguments: object) -> None:
    """With one BLAS thread, as idle ones spin and would add to its CPU time."""
    command = [PEER_PYTHON, PEER_SOURCES / script, *arguments]
    with Child(command, OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1") as child:
        child.finish()


def cpu_s() -> float:
    """Of this process, and of its children that have ended, such as those of flushes."""
    return sum(os.times()[:4])


def require_equal(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise BenchmarkError(f"{what}: found {found}, expected {expected}.")


def milliseconds(call: Callable[[Any], object], requests: Iterable[Any]) -> list[float]:
    times = []
    for request in requests:
        started_s = time.perf_counter()
        call(request)
        times.append((time.perf_counter() - started_s) * 1000)
    return times


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def table(rows: list[Row]) -> str:
    """In Markdown. A row may leave columns out."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    body = ([cell(row.get(name, "")) for name in columns] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *body))


def print_rows(rows: list[Row]) -> None:
    print(table(rows), flush=True)
