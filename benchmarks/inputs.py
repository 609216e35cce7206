"""Inputs that the benchmarks share. Each is made once, and kept in .cache/bench."""

import fcntl
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import xxhash

from benchmarks.benchmark import progress
from benchmarks.timing import ROOT, clickloom
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import Layout, write_events
from clickloom_workers.simulator.traffic import Chunk

CACHE = ROOT / ".cache/bench"
SEED = 100
PART_IMPRESSIONS = 100_000  # the simulator's chunk
_SMALLEST_TRAINED = 20_000


def cached(name: str, make: Callable[[Path], object], version: str = "") -> Path:
    """A folder that `make` has filled. A new version takes the place of the old."""
    folder = CACHE / f"{name}@{version}"
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            progress(f"making {name}")
            for outdated in CACHE.glob(f"{name}@*"):
                shutil.rmtree(outdated)
            (draft := CACHE / f"{name}@draft").mkdir()
            make(draft)
            draft.rename(folder)
    return folder


def source_files(pattern: str) -> list[Path]:
    packages = ("workers", "featurestore", "models")
    return sorted(path for package in packages for path in (ROOT / package).rglob(pattern))


@cache
def code_version() -> str:
    """It changes when numba's cache would."""
    stamps = [(path, path.stat().st_mtime_ns) for path in source_files("*.py")]
    return xxhash.xxh64_hexdigest(repr(stamps).encode())


def write_chunk(chunk: Chunk, path: Path, layout: Layout = "impressions") -> None:
    alone = SimpleNamespace(impressions=len(chunk.impressions), chunks=lambda: iter([chunk]))
    write_events(alone, path, layout=layout)


def events(impressions: int, days: float = 28) -> list[Path]:
    """A simulated log in time order, as JSON Lines under zstd, with 100,000 impressions a file."""

    def make(folder: Path) -> None:
        plain = folder / "plain.jsonl"
        for number, chunk in enumerate(Market(impressions, SEED, days=days).chunks(), 1):
            write_chunk(chunk, plain)
            with pa.output_stream(folder / f"{number:05}.jsonl.zst") as packed:
                packed.write(plain.read_bytes())
            if number % 30 == 0:
                progress(f"  {number * PART_IMPRESSIONS:,} impressions")
        plain.unlink()

    return sorted(cached(f"events-{impressions}-{days}d", make).iterdir())


def is_impression(line: bytes) -> bool:
    return line.startswith(b'{"type":"impression"')


def lines_of(parts: Iterable[Path], impressions: float = float("inf")) -> Iterator[bytes]:
    """The events up to that many impressions, with the clicks among them."""
    for part in parts:
        with pa.input_stream(part) as stream:
            lines = stream.read().split(b"\n")[:-1]
        if impressions >= PART_IMPRESSIONS:
            impressions -= PART_IMPRESSIONS
            yield from lines
            continue
        for line in lines:
            if (impressions := impressions - is_impression(line)) < 0:
                return
            yield line


def write_lines(lines: Iterable[bytes], path: Path) -> Path:
    with path.open("wb") as file:
        file.writelines(line + b"\n" for line in lines)
    return path


def ingested(impressions: int) -> Path:
    """A trained project, made by today's code. Copy it before changing it."""

    def make(folder: Path) -> None:
        clickloom(folder, "ingest", *events(impressions))
        clickloom(folder, "train")

    return cached(f"project-{impressions}", make, code_version())


def compile_kernels() -> None:
    """So that no timed command has to."""

    def make(folder: Path) -> None:
        project = shutil.copytree(ingested(_SMALLEST_TRAINED), folder / "project")
        clickloom(project, "export", "--predict", "-o", project / "rows.parquet")
        clickloom(project, "lookup", "--query", "watch", "--ad-id", "a1")
        shutil.rmtree(project)
        clickloom(project, "ingest", *events(_SMALLEST_TRAINED), CLICKLOOM_COUNTERS__MEMORY="1MiB")
        shutil.rmtree(project)

    cached("compiled", make, code_version())
