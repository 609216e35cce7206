"""The commands that look after the state."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.options import JSON, flag
from clickloom_workers.cli.output import note, print_json, progress, say

if TYPE_CHECKING:
    from clickloom_workers.maintenance.verify import Fault


@click.command()
@click.argument("target")
@JSON
def backup(target: str, as_json: bool) -> None:
    """Copy the state, even while a worker runs. Only new files are sent.

    TARGET is a folder, or an object-store URL such as s3://bucket/prefix.
    """
    from humanfriendly import format_size

    from clickloom_workers.maintenance.backup import backup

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
    from clickloom_workers.maintenance.backup import restore

    with progress("Restoring"):
        copied = restore(open_project(), source)
    if as_json:
        print_json(copied._asdict())
    else:
        say(f"Restored {copied.impressions:,} impressions, as of {copied.created:%F %R} UTC.")


@click.command()
@click.argument("backup", required=False)
@JSON
def verify(backup: str | None, as_json: bool) -> None:
    """Read every file of the state, or of a backup, and exit with 1 if any is damaged.

    BACKUP is a folder, or an object-store URL such as s3://bucket/prefix.
    """
    with progress("Verifying"):
        if backup is None:
            from clickloom_workers.maintenance.verify import verify

            faults: Sequence[Fault] = verify(open_project())
        else:
            from clickloom_workers.maintenance.backup import verify_backup

            faults = verify_backup(backup)
    if as_json:
        print_json({"damaged": [{"path": str(each.path), "message": str(each)} for each in faults]})
    elif not faults:
        say("Every file is whole.")
    for fault in faults:
        note(f"Error: {fault}")
    sys.exit(1 if faults else 0)


@click.command()
@JSON
def migrate(as_json: bool) -> None:
    """Bring older state to this version's format. Writers do it by themselves as they start."""
    from clickloom_workers.jobs.migrate import migrate_project

    with progress("Migrating"):
        before, after = migrate_project(open_project())
    if as_json:
        print_json({"from_format": before, "format": after})
    else:
        say(f"The state has format {after}" + (f", from {before}." if before != after else "."))


@click.command()
@flag("--embedding", help="Learn the embedding afresh, even if it still fits.")
@flag("--allow-loss", help="Drop damaged log files, and what new settings have no place for.")
@JSON
def rebuild(embedding: bool, allow_loss: bool, as_json: bool) -> None:
    """Recompute the state from the log, after damage or a change to the settings that shape it."""
    from clickloom_workers.maintenance.rebuild import rebuild

    with progress("Rebuilding") as report:
        rebuilt = rebuild(
            open_project(), embedding=embedding, allow_loss=allow_loss, on_progress=report
        )
    if as_json:
        print_json(rebuilt._asdict())
        return
    say(f"Rebuilt the counters{' and the embedding' if rebuilt.relearned_embedding else ''}.")
    for path in rebuilt.repaired:
        say(f"Replaced or dropped {path}, which was damaged.")
    if rebuilt.model:
        say(f"The live model was damaged or fitted to other features, and is gone. {rebuilt.model}")
    if rebuilt.changed:
        say("Run `clickloom init` here to update the Feast repo, and restart whatever serves.")


@click.command()
@click.option(
    "--user-id", multiple=True, required=True, metavar="ID", help="Repeat it for several people."
)
@flag("--dry-run", help="Count what would go, and change nothing.")
@JSON
def forget(user_id: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove a person from the log, the dead letters, the profiles and the counters."""
    from clickloom_workers.maintenance.forget import forget

    with progress("Forgetting"):
        forgotten = forget(open_project(), list(user_id), dry_run=dry_run)
    if as_json:
        print_json(forgotten._asdict())
    elif dry_run:
        say(
            f"This would strip {forgotten.impressions:,} impressions, and delete "
            f"{forgotten.counters:,} counters and {forgotten.dead_letters:,} dead letters. "
            "Nothing has been changed."
        )
    else:
        say(
            f"Stripped {forgotten.impressions:,} impressions, and deleted {forgotten.counters:,} "
            f"counters and {forgotten.dead_letters:,} dead letters. "
            "Run `clickloom train` to reach the live model, `clickloom rebuild --embedding` to "
            "reach the words of their queries, and back up again to reach backups."
        )
