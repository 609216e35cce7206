"""The `clickloom` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from clickloom_workers.cli import (
    check,
    evaluate,
    events,
    features,
    models,
    report,
    serve,
    start,
    status,
    train,
    upkeep,
    worker,
)
from clickloom_workers.cli.output import note
from clickloom_workers.cli.service import explained
from clickloom_workers.monitoring.logs import configure_logs

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _options(
    context: typer.Context,
    folder: Annotated[
        Path, typer.Option("-C", metavar="DIR", help="The project folder.", show_default=False)
    ] = Path(),
) -> None:
    """A streaming feature store for click prediction. Start with `clickloom demo`."""
    context.obj = folder


for command in (
    start.demo,
    start.init,
    events.simulate,
    check.check,
    events.ingest,
    worker.worker,
    events.dead_letters,
    train.train,
    evaluate.evaluate,
    features.export,
    features.lookup,
    features.neighbors,
    serve.serve,
    status.status,
    report.report,
    upkeep.backup,
    upkeep.restore,
    upkeep.rebuild,
    upkeep.forget,
):
    app.command()(command)
app.add_typer(models.app, name="models")


def main() -> None:
    configure_logs()
    try:
        app(prog_name="clickloom")
    except Exception as error:
        if (message := explained(error)) is None:
            raise
        note(f"Error: {message}")
        sys.exit(1)
