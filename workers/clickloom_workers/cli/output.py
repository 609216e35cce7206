"""Printing for people and programs. Results go to standard output, all else to standard error."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from clickloom_workers.runtime.display import printable

if TYPE_CHECKING:
    from collections.abc import Callable

    from rich.console import Console
    from rich.table import Table


def shown(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return printable(str(value))


def say(text: str) -> None:
    print(printable(text))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(result: Any) -> None:
    print(msgspec.json.encode(result).decode().replace("\x7f", "\\u007f"))


def make_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> "Table":
    from rich import box
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_header=bool(header), show_edge=False, pad_edge=False)
    for index, column in enumerate(zip(*rows, strict=True)):
        numeric = not any(isinstance(value, str) for value in column)
        title = Text(printable(header[index])) if header else ""
        table.add_column(title, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(shown(value)) for value in row))
    return table


def make_console() -> "Console":
    from rich.console import Console

    width = None if sys.stdout.isatty() else 200
    return Console(width=width, markup=False, emoji=False, highlight=False)


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    make_console().print(make_table(rows, header))


@contextmanager
def progress(label: str) -> Iterator["Callable[[int, int], None]"]:
    """A bar on a terminal, which the block moves by reporting (done, total). Else one line."""
    if not sys.stderr.isatty():
        note(f"{label}...")
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bars:
        task = bars.add_task(label, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)
        bars.update(task, completed=1, total=1)
