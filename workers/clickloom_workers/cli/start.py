"""Commands that make a project."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from clickloom_workers.cli.output import say


def init(context: typer.Context, folder: Annotated[Path, typer.Argument()] = Path()) -> None:
    """Make a project: commented settings and an applied Feast repo."""
    from clickloom_workers.jobs.init import init_project

    project = init_project(context.obj / folder)
    say(
        f"{project.folder} is ready. Next: clickloom -C {shlex.quote(str(project.folder))} ingest FILE"
    )


def demo() -> None:
    pass
