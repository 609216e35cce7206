"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.output import Json, print_json, progress, say


def report(
    context: typer.Context,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")] = Path(
        "report.html"
    ),
    as_json: Json = False,
) -> None:
    """Write one page of charts: traffic, clicks, and the live model's quality."""
    project = open_project(context)
    from clickloom_workers.report.page import write_report

    with progress("Drawing the report") as on_progress:
        write_report(project, output, on_progress)
    if as_json:
        print_json({"path": str(output)})
    else:
        say(f"Wrote {output}.")
