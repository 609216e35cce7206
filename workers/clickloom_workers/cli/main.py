"""The `clickloom` command."""

import errno
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from clickloom_models.errors import ClickloomError
from clickloom_workers.cli import (
    check,
    evaluate,
    events,
    features,
    models,
    serve,
    start,
    status,
    train,
    upkeep,
    worker,
)
from clickloom_workers.cli.output import note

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
    upkeep.backup,
    upkeep.restore,
    upkeep.rebuild,
    upkeep.forget,
):
    app.command()(command)
app.add_typer(models.app, name="models")


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    try:
        app(prog_name="clickloom")
    except Exception as error:
        if os.strerror(errno.ENOSPC) in str(error):  # RocksDB and Polars raise their own types
            note(f"Error: the disk is full ({error}). Free some space and run this again.")
        elif isinstance(error, ClickloomError | OSError):
            note(f"Error: {error}")
        else:
            raise
        sys.exit(1)
