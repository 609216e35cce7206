"""The `report` command."""

from pathlib import Path

import click

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.options import JSON, PATH
from clickloom_workers.cli.output import print_json, progress, say


@click.command()
@click.option("--output", "-o", type=PATH, default="report.html", help="The HTML file to write.")
@JSON
def report(output: Path, as_json: bool) -> None:
    """Write one page of charts: traffic, clicks, and the live model's quality."""
    project = open_project()
    from clickloom_workers.report.page import write_report

    with progress("Drawing the report") as on_progress:
        write_report(project, output, on_progress)
    if as_json:
        print_json({"path": str(output)})
    else:
        say(f"Wrote {output}.")
