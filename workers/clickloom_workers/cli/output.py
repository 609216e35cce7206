"""Printing for people and programs. Results go to standard output, all else to standard error."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import msgspec

from clickloom_workers.runtime.display import printable
from clickloom_workers.runtime.progress import OnProgress, ignore_progress, terminal_bar
from clickloom_workers.runtime.tables import make_table

if TYPE_CHECKING:
    from rich.console import Console


def say(text: str) -> None:
    print(printable(text))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(result: Any) -> None:
    print(msgspec.json.encode(result).decode().replace("\x7f", "\\u007f"))


def make_console() -> Console:
    from rich.console import Console

    width = None if sys.stdout.isatty() else 200
    return Console(width=width, markup=False, emoji=False, highlight=False)


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    make_console().print(make_table(rows, header))


def progress(label: str) -> AbstractContextManager[OnProgress]:
    """A bar on a terminal, and one line elsewhere."""
    if sys.stderr.isatty():
        return terminal_bar(label)
    note(f"{label}...")
    return nullcontext(ignore_progress)
