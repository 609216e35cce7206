"""What commands share: the project they act on, and how long-running ones are stopped."""

import signal
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from clickloom_featurestore.project import Project


def project_folder() -> Path:
    """What -C names."""
    return click.get_current_context().obj


def open_project() -> Project:
    from clickloom_featurestore.project import Project

    return Project.open(project_folder())


def stop_on_signals() -> Event:
    """An event that SIGTERM, Ctrl-C or a closed terminal sets. A second one ends the process."""
    stop = Event()

    def request_stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, request_stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, request_stop)
    return stop
