"""The `train` command."""

import sys
from typing import Annotated

import typer

from clickloom_workers.cli.context import open_project, stop_on_signals
from clickloom_workers.cli.output import Json, print_json, progress, say, shown
from clickloom_workers.training.result import TrainResult


def train(
    context: typer.Context,
    every: Annotated[
        str | None, typer.Option(help="Train now, and again at this interval.", metavar="1h")
    ] = None,
    cron: Annotated[
        str | None, typer.Option(help="Train at these times, in UTC.", metavar='"0 3 * * *"')
    ] = None,
    as_json: Json = False,
) -> None:
    """Retrain the click model, and publish it if the gate passes.

    A single run exits 0 if it publishes or keeps a model as good, and 3 if the data is unfit.
    """
    if every is not None and cron is not None:
        raise typer.BadParameter("give --every or --cron, not both")
    project = open_project(context)

    def show(result: TrainResult) -> None:
        print_json(result) if as_json else say(_described(result))
        sys.stdout.flush()

    if every is None and cron is None:
        from clickloom_workers.training.job import train

        with progress("Training") as report:
            result = train(project, report)
        show(result)
        raise typer.Exit(result.exit_code)
    stop = stop_on_signals()
    from clickloom_workers.training import schedule

    project.manifest()
    times = schedule.every(every or "") if cron is None else schedule.cron(cron)
    schedule.run_schedule(project, times, stop, at_once=cron is None, on_result=show)


def _described(result: TrainResult) -> str:
    if not result.rows:
        return result.reason
    return (
        f"Fitted to {result.rows:,} impressions. On the {result.held_out_rows:,} after them: "
        f"AUC {shown(result.auc)}, log loss {shown(result.log_loss)}, normalized entropy "
        f"{shown(result.normalized_entropy)}, calibration {shown(result.calibration)}.\n"
        f"{result.reason}"
    )
