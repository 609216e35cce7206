"""Commands that make and take events."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from clickloom_workers.cli.context import Format, open_project
from clickloom_workers.cli.output import Json, note, print_json, print_table, progress, say


class Layout(StrEnum):
    impressions = "impressions"
    requests = "requests"


def simulate(
    context: typer.Context,
    impressions: Annotated[int, typer.Option(min=1)] = 100_000,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="JSON Lines; gzip if it ends in .gz.")
    ] = None,
    kafka: Annotated[
        bool, typer.Option("--kafka", help="Produce to the project's topics.")
    ] = False,
    rate: Annotated[
        float | None, typer.Option(min=0.1, help="With --kafka: live impressions a second.")
    ] = None,
    layout: Annotated[
        Layout, typer.Option(help="One record an ad, or one a page.")
    ] = Layout.impressions,
    truth: Annotated[
        bool, typer.Option("--truth", help="Add each row's true_probability.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a realistic event log, or produce it to Kafka."""
    if kafka == (output is not None):
        raise typer.BadParameter("give either -o FILE or --kafka")
    from clickloom_workers.kafka.client import open_producer
    from clickloom_workers.simulator.market import Market
    from clickloom_workers.simulator.output import produce_events, write_events

    market = Market(impressions, seed)
    with progress("Simulating"):
        if output is not None:
            counts = write_events(market, output, truth=truth, layout=layout.value)
        else:
            settings = open_project(context).settings.kafka
            topics = settings.impressions_topic, settings.clicks_topic
            counts = produce_events(market, open_producer(settings), *topics, rate=rate)
    if as_json:
        print_json({"impressions": counts.impressions, "clicks": counts.clicks})
    else:
        say(f"{counts.impressions:,} impressions and {counts.clicks:,} clicks")


def ingest(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(help="Files, folders, globs or URLs; - for stdin.")],
    format: Format = None,
    as_json: Json = False,
) -> None:
    """Run files through the pipeline. What has been counted is not counted again."""
    project = open_project(context)
    from clickloom_workers.jobs.ingest import ingest

    with progress("Ingesting") as report:
        added, causes, skipped = ingest(project, files, format=format, on_progress=report)
    if as_json:
        print_json(asdict(added) | {"rejected_by_cause": causes, "skipped_files": skipped})
        return
    for file in skipped:
        say(f"Skipped {file}: it has been ingested already.")
    print_table((name.replace("_", " "), count) for name, count in asdict(added).items())
    if causes:
        say("\nRejected records (`clickloom dead-letters` shows them):")
        print_table(causes.items())


def dead_letters(
    context: typer.Context,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write every record, to mend and ingest.")
    ] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Send those from Kafka back to their topics.")
    ] = False,
    last: Annotated[int, typer.Option(min=1, help="How many to show.")] = 20,
    as_json: Json = False,
) -> None:
    """Show the records that were rejected, with place and cause."""
    project = open_project(context)
    from clickloom_workers.jobs.dead_letters import (
        newest_dead_letters,
        replay_dead_letters,
        write_dead_letters,
    )

    if output is not None:
        note(f"Wrote {write_dead_letters(project, output):,} records to {output}.")
    if replay:
        note(f"Sent {replay_dead_letters(project):,} records back to their topics.")
    letters = newest_dead_letters(project, last)
    if as_json:
        print_json({"dead_letters": letters})
    else:
        say("\n".join(letter["detail"] for letter in letters) or "No record has been rejected.")
