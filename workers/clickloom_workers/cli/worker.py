"""The `worker` command."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import asdict

from clickloom_workers.cli.context import Format, open_project, stop_on_signals
from clickloom_workers.cli.output import Json, print_json
from clickloom_workers.cli.service import LOOPBACK, MetricsHost, MetricsPort, service
from clickloom_workers.monitoring.logs import log_event

if TYPE_CHECKING:
    from clickloom_workers.monitoring.endpoint import Exporter


class Role(StrEnum):
    ALL = "all"
    JOIN = "join"
    EMBED = "embed"
    STORE = "store"


def worker(
    context: typer.Context,
    cluster: Annotated[bool, typer.Option("--cluster", help="Share the work with others.")] = False,
    role: Annotated[
        list[Role] | None, typer.Option(help="With --cluster; may be repeated. Default: all.")
    ] = None,
    processes: Annotated[
        int, typer.Option(min=1, max=256, help="With --cluster: for join, and for embed.")
    ] = 1,
    format: Format = None,
    until_caught_up: Annotated[
        bool, typer.Option("--until-caught-up", help="Stop at the end of the topics.")
    ] = False,
    reset_offsets: Annotated[
        bool, typer.Option("--reset-offsets", help="Read the topics from their start again.")
    ] = False,
    leave_cluster: Annotated[
        bool, typer.Option("--leave-cluster", help="Carry on alone from a replica's state.")
    ] = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
    as_json: Json = False,
) -> None:
    """Consume Kafka until stopped."""
    if not cluster and (role or processes > 1):
        raise typer.BadParameter("--role and --processes go with --cluster")
    if cluster and (until_caught_up or leave_cluster):
        raise typer.BadParameter("--until-caught-up and --leave-cluster do not go with --cluster")
    project, stop = open_project(context), stop_on_signals()
    exporter: Exporter = "relay" if set(role or ()) == {Role.JOIN} else "worker"
    with service(project, exporter, metrics_host, metrics_port):
        if cluster:
            from clickloom_workers.cluster.host import ROLES, run_host

            roles = ROLES if not role or Role.ALL in role else [each.value for each in role]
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
