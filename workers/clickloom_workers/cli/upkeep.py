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


def rebuild(
    context: typer.Context,
    embedding: Annotated[
        bool, typer.Option("--embedding", help="Learn the embedding afresh, even if it still fits.")
    ] = False,
    allow_loss: Annotated[
        bool, typer.Option("--allow-loss", help="Drop what the new settings have no place for.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Recompute the state from the log, after settings that shape it have changed."""
    from clickloom_workers.upkeep.rebuild import rebuild

    with progress("Rebuilding") as report:
        rebuilt = rebuild(
            open_project(context), embedding=embedding, allow_loss=allow_loss, on_progress=report
        )
    if as_json:
        print_json(rebuilt._asdict())
        return
    say(f"Rebuilt the counters{' and the embedding' if rebuilt.relearned_embedding else ''}.")
    if rebuilt.model:
        say(f"The live model was fitted to other features, and is withdrawn. {rebuilt.model}")
    if rebuilt.changed:
        say("Run `clickloom init` here to update the Feast repo, and restart whatever serves.")


def forget(
    context: typer.Context,
    user_id: Annotated[list[str], typer.Option(help="Repeat it for several people.", metavar="ID")],
    as_json: Json = False,
) -> None:
    """Remove a person from the log, the dead letters, the profiles and the counters."""
    from clickloom_workers.upkeep.forget import forget

    with progress("Forgetting"):
        forgotten = forget(open_project(context), user_id)
    if as_json:
        print_json(forgotten._asdict())
    else:
        say(
            f"Stripped {forgotten.impressions:,} impressions, and deleted {forgotten.counters:,} "
            f"counters and {forgotten.dead_letters:,} dead letters. Back up again to reach backups."
        )
