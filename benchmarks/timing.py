"""What the benchmarks share: timing a command, and printing a result."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

PEER_PYTHON = Path(__file__).resolve().parents[1] / ".cache/peers/bin/python"  # `make peers`


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float


def cost_of(command: Sequence[object], **environment: str) -> Cost:
    """Run a command to its end. Start-up counts."""
    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), env=os.environ | environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    cpu_s = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - started, cpu_s, usage.ru_maxrss / 1024)


def clickloom(folder: Path, *arguments: object, **environment: str) -> Cost:
    """Run a command on a project, which has the default settings if it is new."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "clickloom.toml").touch()
    return cost_of(
        [sys.executable, "-m", "clickloom_workers", "-C", folder, *arguments], **environment
    )


def print_rows(rows: list[dict[str, Any]]) -> None:
    """As a Markdown table, ready for the docs."""

    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return f"{value:,}" if isinstance(value, int) else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)
