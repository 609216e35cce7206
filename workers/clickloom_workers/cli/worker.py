"""The `worker` command."""

from enum import StrEnum
from typing import Annotated

import typer

from clickloom_workers.cli.context import Format, open_project, stop_on_signals
from clickloom_workers.cli.output import Json, note, print_json


class Role(StrEnum):
    all = "all"
    join = "join"
    embed = "embed"
    store = "store"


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
    as_json: Json = False,
) -> None:
    """Consume Kafka until stopped."""
    if not cluster and (role or processes > 1):
        raise typer.BadParameter("--role and --processes go with --cluster")
    if cluster and (until_caught_up or leave_cluster):
        raise typer.BadParameter("--until-caught-up and --leave-cluster do not go with --cluster")
    project, stop = open_project(context), stop_on_signals()
    if cluster:
        from clickloom_workers.cluster.host import ROLES, run_host

        roles = ROLES if not role or Role.all in role else [each.value for each in role]
        run_host(
            project,
            stop,
            roles=roles,
            processes=processes,
            format=format,
            reset_offsets=reset_offsets,
        )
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
    if as_json:
        print_json(added)
    else:
        note(f"Stopped after {added.impressions:,} impressions and {added.clicks:,} clicks.")
