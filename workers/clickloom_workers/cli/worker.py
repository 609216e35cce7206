"""The `worker` command."""

from typing import TYPE_CHECKING

import click
from msgspec.structs import asdict

from clickloom_workers.cli.context import open_project, stop_on_signals
from clickloom_workers.cli.options import FORMAT, JSON, METRICS_HOST, METRICS_PORT, flag
from clickloom_workers.cli.output import print_json
from clickloom_workers.cli.service import service
from clickloom_workers.runtime.logs import log_event

if TYPE_CHECKING:
    from clickloom_workers.monitoring.endpoint import Exporter


@click.command()
@flag("--cluster", help="Share the work with others.")
@click.option(
    "--role",
    type=click.Choice(["all", "join", "embed", "store"]),
    multiple=True,
    help="With --cluster; may be repeated. Default: all.",
)
@click.option(
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    help="With --cluster: for join, and for embed.",
)
@FORMAT
@flag("--until-caught-up", help="Stop at the end of the topics.")
@flag("--reset-offsets", help="Read the topics from their start again.")
@flag("--leave-cluster", help="Carry on alone from a replica's state.")
@METRICS_PORT
@METRICS_HOST
@JSON
def worker(
    cluster: bool,
    role: tuple[str, ...],
    processes: int,
    format: str | None,
    until_caught_up: bool,
    reset_offsets: bool,
    leave_cluster: bool,
    metrics_port: int | None,
    metrics_host: str,
    as_json: bool,
) -> None:
    """Consume Kafka until stopped."""
    if not cluster and (role or processes > 1):
        raise click.UsageError("--role and --processes go with --cluster")
    if cluster and (until_caught_up or leave_cluster):
        raise click.UsageError("--until-caught-up and --leave-cluster do not go with --cluster")
    project, stop = open_project(), stop_on_signals()
    exporter: Exporter = "relay" if set(role) == {"join"} else "worker"
    with service(project, exporter, metrics_host, metrics_port):
        if cluster:
            from clickloom_workers.jobs.cluster_host import ROLES, run_host

            roles = ROLES if not role or "all" in role else role
            log_event("starting", f"Joining the cluster as {', '.join(roles)}.", roles=roles)
            run_host(
                project,
                stop,
                roles=roles,
                processes=processes,
                format=format,
                reset_offsets=reset_offsets,
            )
            log_event("stopped", "Left the cluster.")
            return
        from clickloom_workers.jobs.worker import run_worker

        added = run_worker(
            project,
            stop,
            format=format,
            until_caught_up=until_caught_up,
            reset_offsets=reset_offsets,
            leave_cluster=leave_cluster,
        )
    message = f"Stopped after {added.impressions:,} impressions and {added.clicks:,} clicks."
    log_event("stopped", message, **asdict(added))
    if as_json:
        print_json(added)
