"""What commands share: the project they act on, and how long-running ones are stopped."""

import signal
from threading import Event
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from clickloom_featurestore.project import Project

Format = Annotated[
    str | None, typer.Option(help="metarank or ubi, for events in those layouts.", metavar="LAYOUT")
]


def open_project(context: typer.Context) -> "Project":
    from clickloom_featurestore.project import Project

    return Project.open(context.obj)


def stop_on_signals() -> Event:
    """An event that SIGTERM or Ctrl-C sets. A second signal ends the process at once."""
    stop = Event()

    def request_stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, request_stop)
    return stop
