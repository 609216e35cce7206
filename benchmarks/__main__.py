"""Run benchmarks, and print their tables. docs/benchmarks.md has the methods."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import traceback
import warnings
from dataclasses import fields
from importlib import import_module
from pathlib import Path

from benchmarks.benchmark import Benchmark, Found, progress
from benchmarks.inputs import CACHE
from benchmarks.page import PAGE, quote
from benchmarks.timing import cell, print_rows

NAMES = (
    *("streaming", "embeddings", "logistic", "serving", "retrieval"),
    *("freshness", "pipeline", "hogwild", "width", "scale", "long_run"),
)


def parser_of(kind: type[Benchmark] | None) -> argparse.ArgumentParser:
    about = sys.modules[kind.__module__].__doc__ if kind else __doc__
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=about, formatter_class=layout
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; or all")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="put the tables in docs/benchmarks.md")
    mode.add_argument("--trial", action="store_true", help="toy sizes, to see that it runs")
    mode.add_argument("--prepare", action="store_true", help="only make the cached inputs")
    if kind:
        cases = list(kind().cases())
        parser.add_argument(
            "--only", nargs="+", choices=cases, metavar="CASE", help=" ".join(cases)
        )
        for size in fields(kind):
            option = f"--{size.name.replace('_', '-')}"
            parser.add_argument(option, type=size.type, help=f"default {cell(size.default)}")
    return parser


def run(name: str, benchmark: Benchmark, only: list[str] | None, write: bool) -> list[str]:
    """Returns the cases that failed. A table keeps the written rows of cases that are left out."""
    cases, saved, failed = benchmark.cases(), CACHE / f"{name}.json", []
    page = PAGE
    if not write:  # the same steps, on copies
        folder = benchmark.new_folder()
        saved, page = folder / saved.name, Path(shutil.copy(PAGE, folder))
    found: Found = json.loads(saved.read_text()) if only and saved.exists() else {}

    def shown() -> tuple[dict, list]:
        known = {case: found[case] for case in cases if case in found}
        tables = {region: rows for region, rows in benchmark.tables(known).items() if rows}
        return tables, [goal.row() for goal in benchmark.goals(known)]

    for case in only or cases:
        progress(f"{name}: {case}")
        found.pop(case, None)
        try:
            for row in cases[case]():
                found.setdefault(case, []).append(row)
                progress("  " + "; ".join(f"{key} {cell(value)}" for key, value in row.items()))
                saved.write_text(json.dumps(found, indent=1))
                quote(*shown(), page)
        except Exception:
            traceback.print_exc()
            failed.append(case)
    tables, goals = shown()
    for rows in filter(None, [*tables.values(), goals]):
        print()
        print_rows(rows)
    return failed


def run_one(name: str) -> list[str]:
    kind = getattr(import_module(f"benchmarks.{name}"), name.title().replace("_", ""))
    options = parser_of(kind).parse_args()
    given = {size.name: getattr(options, size.name) for size in fields(kind)}
    sizes = {size: value for size, value in given.items() if value is not None}
    benchmark = kind(**(kind.TRIAL if options.trial else {}) | sizes)
    with benchmark.resources:
        if options.prepare:
            benchmark.prepare()
            return []
        return run(name, benchmark, options.only, options.write)


def run_each() -> list[str]:
    """A process for each, so that none inherits another's memory or failure."""
    parser = parser_of(None)
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)}. Choose from {', '.join(NAMES)}.")
    mode = [f"--{flag}" for flag in ("write", "trial", "prepare") if getattr(options, flag)]
    command = [sys.executable, "-m", "benchmarks", *mode]
    return [name for name in options.names or NAMES if subprocess.call([*command, name])]


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an install has its bytecode
    warnings.filterwarnings("ignore", module="ibis")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers are stopped
    CACHE.mkdir(parents=True, exist_ok=True)
    named = [word for word in sys.argv if word in NAMES]
    failed = run_one(named[0]) if len(named) == 1 else run_each()
    progress("done")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
