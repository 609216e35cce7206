"""The `train` command."""

import logging
import sys

import click
from msgspec.structs import asdict

from clickloom_workers.cli.context import open_project, stop_on_signals
from clickloom_workers.cli.options import (
    JSON,
    METRICS_HOST,
    METRICS_PORT,
)
from clickloom_workers.cli.output import print_json, progress, say
from clickloom_workers.cli.service import service
from clickloom_workers.runtime.logs import log_event
from clickloom_workers.runtime.tables import shown
from clickloom_workers.training.result import TrainResult


@click.command()
@click.option("--every", metavar="1h", help="Train now, and again at this interval.")
@click.option("--cron", metavar='"0 3 * * *"', help="Train at these times, in UTC.")
@METRICS_PORT
@METRICS_HOST
@JSON
def train(
    every: str | None, cron: str | None, metrics_port: int | None, metrics_host: str, as_json: bool
) -> None:
    """Retrain the click model, and publish it if the gate passes.

    A single run exits 0 if it publishes or keeps a model as good, and 3 if the data is unfit.
    """
    if every is not None and cron is not None:
        raise click.UsageError("give --every or --cron, not both")
    if every is None and cron is None and metrics_port is not None:
        raise click.UsageError("--metrics-port goes with --every or --cron")
    project = open_project()

    def show(result: TrainResult) -> None:
        print_json(result) if as_json else say(_described(result))
        sys.stdout.flush()

    if every is None and cron is None:
        from clickloom_workers.training.job import train

        with progress("Training") as report:
            result = train(project, report)
        show(result)
        sys.exit(result.exit_code)

    def log_and_show(result: TrainResult) -> None:
        level = logging.WARNING if result.exit_code else logging.INFO
        log_event(result.outcome, _described(result), level, **asdict(result))
        if as_json:
            show(result)

    stop = stop_on_signals()
    from clickloom_workers.training import schedule

    times = schedule.every(every or "") if cron is None else schedule.cron(cron)
    with service(project, "trainer", metrics_host, metrics_port):
        project.manifest()
        log_event("started", f"Training on the schedule {every or cron}.", every=every, cron=cron)
        schedule.run_schedule(project, times, stop, at_once=cron is None, on_result=log_and_show)
    log_event("stopped", "The schedule has stopped.")


def _described(result: TrainResult) -> str:
    if not result.rows:
        return result.reason
    return (
        f"Fitted to {result.rows:,} impressions. On the {result.held_out_rows:,} after them: "
        f"AUC {shown(result.auc)}, log loss {shown(result.log_loss)}, normalized entropy "
        f"{shown(result.normalized_entropy)}, calibration {shown(result.calibration)}.\n"
        f"{result.reason}"
    )
