"""The `train` command."""

import typer

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.output import Json, print_json, progress, say


def train(context: typer.Context, as_json: Json = False) -> None:
    """Retrain the click model, and publish it if the gate passes."""
    project = open_project(context)
    from clickloom_workers.training.job import train

    with progress("Training") as report:
        result = train(project, report)
    if as_json:
        print_json(result)
    else:
        say(result.reason)
    raise typer.Exit(result.exit_code)
