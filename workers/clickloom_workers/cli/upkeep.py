"""The commands that look after the state."""

from typing import Annotated

import typer

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.output import Json, print_json, progress, say

_PLACE = "A folder, or an object-store URL such as s3://bucket/prefix."


def backup(
    context: typer.Context,
    target: Annotated[str, typer.Argument(help=_PLACE)],
    as_json: Json = False,
) -> None:
    """Copy the state, even while a worker runs. Only new files are sent."""
    from humanfriendly import format_size

    from clickloom_workers.upkeep.backup import backup

    with progress("Backing up"):
        copied = backup(open_project(context), target)
    if as_json:
        print_json(copied._asdict())
    else:
        say(
            f"Backed up {copied.impressions:,} impressions: {format_size(copied.bytes)}, "
            f"of which {format_size(copied.copied_bytes)} was new."
        )


def restore(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help=_PLACE)],
    as_json: Json = False,
) -> None:
    """Fill a project that has no state from a backup."""
    from clickloom_workers.upkeep.backup import restore

    with progress("Restoring"):
        copied = restore(open_project(context), source)
    if as_json:
        print_json(copied._asdict())
    else:
        say(f"Restored {copied.impressions:,} impressions, as of {copied.created:%F %R} UTC.")
