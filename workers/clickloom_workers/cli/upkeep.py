"""The commands that look after the state."""

import click

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.options import JSON, flag
from clickloom_workers.cli.output import print_json, progress, say


@click.command()
@click.argument("target")
@JSON
def backup(target: str, as_json: bool) -> None:
    """Copy the state, even while a worker runs. Only new files are sent.

    TARGET is a folder, or an object-store URL such as s3://bucket/prefix.
    """
    from humanfriendly import format_size

    from clickloom_workers.upkeep.backup import backup

    with progress("Backing up"):
        copied = backup(open_project(), target)
    if as_json:
        print_json(copied._asdict())
    else:
        say(
            f"Backed up {copied.impressions:,} impressions: {format_size(copied.bytes)}, "
            f"of which {format_size(copied.copied_bytes)} was new."
        )


@click.command()
@click.argument("source")
@JSON
def restore(source: str, as_json: bool) -> None:
    """Fill a project that has no state from a backup.

    SOURCE is a folder, or an object-store URL such as s3://bucket/prefix.
    """
    from clickloom_workers.upkeep.backup import restore

    with progress("Restoring"):
        copied = restore(open_project(), source)
    if as_json:
        print_json(copied._asdict())
    else:
        say(f"Restored {copied.impressions:,} impressions, as of {copied.created:%F %R} UTC.")


@click.command()
@flag("--embedding", help="Learn the embedding afresh, even if it still fits.")
@flag("--allow-loss", help="Drop what the new settings have no place for.")
@JSON
def rebuild(embedding: bool, allow_loss: bool, as_json: bool) -> None:
    """Recompute the state from the log, after settings that shape it have changed."""
    from clickloom_workers.upkeep.rebuild import rebuild

    with progress("Rebuilding") as report:
        rebuilt = rebuild(
            open_project(), embedding=embedding, allow_loss=allow_loss, on_progress=report
        )
    if as_json:
        print_json(rebuilt._asdict())
        return
    say(f"Rebuilt the counters{' and the embedding' if rebuilt.relearned_embedding else ''}.")
    if rebuilt.model:
        say(f"The live model was fitted to other features, and is withdrawn. {rebuilt.model}")
    if rebuilt.changed:
        say("Run `clickloom init` here to update the Feast repo, and restart whatever serves.")


@click.command()
@click.option(
    "--user-id", multiple=True, required=True, metavar="ID", help="Repeat it for several people."
)
@JSON
def forget(user_id: tuple[str, ...], as_json: bool) -> None:
    """Remove a person from the log, the dead letters, the profiles and the counters."""
    from clickloom_workers.upkeep.forget import forget

    with progress("Forgetting"):
        forgotten = forget(open_project(), list(user_id))
    if as_json:
        print_json(forgotten._asdict())
    else:
        say(
            f"Stripped {forgotten.impressions:,} impressions, and deleted {forgotten.counters:,} "
            f"counters and {forgotten.dead_letters:,} dead letters. "
            "Run `clickloom train` to reach the live model, `clickloom rebuild --embedding` to "
            "reach the words of their queries, and back up again to reach backups."
        )
