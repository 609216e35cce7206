"""The marked regions of docs/benchmarks.md."""

import re
from pathlib import Path

from benchmarks.timing import ROOT, BenchmarkError, Row, table

PAGE = ROOT / "docs/benchmarks.md"


def _region(text: str, name: str) -> re.Match[str]:
    if found := re.search(rf"<!-- {name} -->\n(.*?)<!-- /{name} -->", text, re.DOTALL):
        return found
    raise BenchmarkError(f"The page has no region {name}. Add <!-- {name} --> <!-- /{name} -->.")


def _replaced(text: str, name: str, body: str) -> str:
    start, end = _region(text, name).span(1)
    return f"{text[:start]}\n{body}\n\n{text[end:]}"


def quote(tables: dict[str, list[Row]], goals: list[Row], page: Path) -> None:
    """Replace each table. A goal replaces the line that has its first two cells, or is added."""
    text = page.read_text()
    for name, rows in tables.items():
        text = _replaced(text, name, table(rows))
    if goals:
        lines = [*_region(text, "goals")[1].strip().splitlines(), *table(goals).splitlines()]
        by_work = {tuple(line.split("|")[1:3]): line for line in lines}
        text = _replaced(text, "goals", "\n".join(by_work.values()))
    page.write_text(text)
