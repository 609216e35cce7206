"""The `clickloom` command."""

import atexit
import gc
import signal
import sys
from pathlib import Path
from typing import Any

import click

from clickloom_workers.cli import (
    check,
    evaluate,
    events,
    features,
    maintenance,
    models,
    report,
    serve,
    start,
    status,
    train,
    worker,
)
from clickloom_workers.cli.options import PATH
from clickloom_workers.cli.output import note
from clickloom_workers.cli.service import explained
from clickloom_workers.runtime.logs import configure_logs

# These commands are short. Garbage collection during their imports would be much of their time.
_BRIEF = ("lookup", "neighbors")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order of a user's work, not of the alphabet."""
        return list(self.commands)

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        """Use the whole first line of the help as the summary; click would truncate it."""
        cmd.short_help = (cmd.help or "").partition("\n")[0]
        super().add_command(cmd, name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 100})
@click.option("-C", "folder", type=PATH, default=".", metavar="DIR", help="The project folder.")
@click.version_option(package_name="clickloom")
@click.pass_context
def app(context: click.Context, folder: Path) -> None:
    """A streaming feature store for click prediction. Start with `clickloom demo`."""
    context.obj = folder
    if context.invoked_subcommand in _BRIEF:
        gc.disable()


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
    maintenance.backup,
    maintenance.restore,
    maintenance.verify,
    maintenance.rebuild,
    maintenance.migrate,
    maintenance.forget,
    models.models,
):
    app.add_command(command)


def main() -> None:
    configure_logs()
    atexit.register(gc.freeze)  # or Python ends by searching numba's many objects for garbage
    try:
        app(prog_name="clickloom")
    except Exception as error:
        if (message := explained(error)) is None:
            raise
        note(f"Error: {message}")
        sys.exit(1)
