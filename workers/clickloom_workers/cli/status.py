"""The `status` command."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import click

from clickloom_workers.cli.context import open_project, stop_on_signals
from clickloom_workers.cli.options import JSON, flag
from clickloom_workers.cli.output import make_console, print_json, say
from clickloom_workers.runtime.display import printable
from clickloom_workers.runtime.tables import make_table

if TYPE_CHECKING:
    from rich.console import RenderableType

_WATCH_S = 2.0
_STYLES = {"idle": "dim", "ok": "green", "warning": "yellow", "problem": "bold red"}
_COUNTS = (
    "impressions",
    "clicks",
    "duplicates",
    "orphan_clicks",
    "late_clicks",
    "rejected",
    "ignored",
)


@click.command()
@flag("--watch", help="Refresh until Ctrl-C.")
@flag("--check", help="Exit 1 if there is a problem.")
@flag("--ready", help="Say only whether the worker has caught up and can be read; exit 1 if not.")
@JSON
def status(watch: bool, check: bool, ready: bool, as_json: bool) -> None:
    """Show whether all is well, what has been counted, and which model is live."""
    from clickloom_workers.jobs.status import status

    if watch + check + ready > 1:
        raise click.UsageError("give one of --watch, --check and --ready")
    if ready:
        _probe(as_json)
    project, stop = open_project(), stop_on_signals() if watch else None
    with _printer(as_json, in_place=watch and sys.stdout.isatty()) as show:
        while True:
            show(found := status(project))
            sys.stdout.flush()
            if stop is None or stop.wait(_WATCH_S):
                break
    if check and found["health"] == "problem":
        sys.exit(1)


def _probe(as_json: bool) -> NoReturn:
    from clickloom_workers.monitoring.readiness import why_unready
    from clickloom_workers.monitoring.vitals import read_vitals

    reason = why_unready(read_vitals(open_project()))
    if as_json:
        print_json({"ready": reason is None, "reason": reason})
    else:
        say(f"Not ready. {reason}" if reason else "Ready.")
    sys.exit(1 if reason else 0)


@contextmanager
def _printer(as_json: bool, *, in_place: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    if as_json:
        yield print_json
    elif in_place:
        from rich.live import Live

        with Live(console=make_console(), auto_refresh=False) as live:
            yield lambda found: live.update(_view(found), refresh=True)
    else:
        yield lambda found: make_console().print(_view(found))


def _view(found: dict[str, Any]) -> RenderableType:
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    from clickloom_workers.monitoring.checks import verdict

    level, headline = verdict(found["checks"])
    checks = Table.grid(padding=(0, 2))
    for check in found["checks"]:
        message = Text(printable(check.message), "dim" if check.level == "idle" else "")
        checks.add_row(Text(check.level, _STYLES[check.level]), check.part, message)
    header = [name.removesuffix("_clicks") for name in _COUNTS]
    counts = make_table([[found[name] for name in _COUNTS]], header)
    return Group(Text(headline, f"bold {_STYLES[level]}"), "", checks, "", counts)
