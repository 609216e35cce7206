"""The `status` command."""

import typer

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.output import Json, print_json, print_table


def status(context: typer.Context, as_json: Json = False) -> None:
    """Show what has been counted, and which model is live."""
    from clickloom_workers.jobs.status import status

    found = status(open_project(context))
    if as_json:
        print_json(found)
    else:
        print_table((name.replace("_", " "), value) for name, value in found.items())
