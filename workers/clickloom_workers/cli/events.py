"""Commands that make and take events."""

from pathlib import Path
from typing import Literal

import click
from msgspec.structs import asdict

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.options import FILES, FORMAT, JSON, PATH, flag
from clickloom_workers.cli.output import note, print_json, print_table, progress, say


@click.command()
@click.option("--impressions", type=click.IntRange(1), default=100_000)
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--output", "-o", type=PATH, help="JSON Lines; gzip if it ends in .gz.")
@flag("--kafka", help="Produce to the project's topics.")
@click.option("--rate", type=click.FloatRange(0.1), help="With --kafka: live impressions a second.")
@click.option(
    "--layout",
    type=click.Choice(["impressions", "requests"]),
    default="impressions",
    help="One record an ad, or one a page.",
)
@flag("--truth", help="Add each row's true_probability.")
@JSON
def simulate(
    impressions: int,
    seed: int,
    output: Path | None,
    kafka: bool,
    rate: float | None,
    layout: Literal["impressions", "requests"],
    truth: bool,
    as_json: bool,
) -> None:
    """Write a realistic event log, or produce it to Kafka."""
    if kafka == (output is not None):
        raise click.UsageError("give either -o FILE or --kafka")
    from clickloom_workers.simulator.market import Market
    from clickloom_workers.simulator.output import produce_events, write_events

    market = Market(impressions, seed)
    with progress("Simulating"):
        if output is not None:
            counts = write_events(market, output, truth=truth, layout=layout)
        else:
            from clickloom_workers.kafka.client import open_producer

            settings = open_project().settings.kafka
            topics = settings.impressions_topic, settings.clicks_topic
            counts = produce_events(market, open_producer(settings), *topics, rate=rate)
    if as_json:
        print_json({"impressions": counts.impressions, "clicks": counts.clicks})
    else:
        say(f"{counts.impressions:,} impressions and {counts.clicks:,} clicks")


@click.command()
@FILES
@FORMAT
@JSON
def ingest(files: tuple[str, ...], format: str | None, as_json: bool) -> None:
    """Run files through the pipeline. What has been counted is not counted again.

    FILES are files, folders, globs or URLs, or - for standard input.
    """
    project = open_project()
    from clickloom_workers.jobs.ingest import ingest

    with progress("Ingesting") as report:
        added, causes, skipped, warnings = ingest(project, files, format=format, on_progress=report)
    for warning in warnings:
        note(f"Warning: {warning}")
    if as_json:
        print_json(
            asdict(added)
            | {"rejected_by_cause": causes, "skipped_files": skipped, "warnings": warnings}
        )
        return
    for file in skipped:
        say(f"Skipped {file}: it has been ingested already.")
    print_table((name.replace("_", " "), count) for name, count in asdict(added).items())
    if causes:
        say("\nRejected records (`clickloom dead-letters` shows them):")
        print_table(causes.items())


@click.command()
@click.option("--output", "-o", type=PATH, help="Write every record, to correct and ingest.")
@flag("--replay", help="Send those from Kafka back to their topics, each once.")
@click.option("--last", type=click.IntRange(1), default=20, help="How many to show.")
@JSON
def dead_letters(output: Path | None, replay: bool, last: int, as_json: bool) -> None:
    """Show the records that were rejected, with place and cause."""
    project = open_project()
    from clickloom_workers.jobs.dead_letters import (
        newest_dead_letters,
        replay_dead_letters,
        write_dead_letters,
    )

    if output is not None:
        note(f"Wrote {write_dead_letters(project, output):,} records to {output}.")
    if replay:
        note(f"Sent {replay_dead_letters(project):,} records back to their topics.")
    letters = newest_dead_letters(project, last).to_dicts()
    if as_json:
        print_json({"dead_letters": letters})
    else:
        say("\n".join(letter["detail"] for letter in letters) or "No record has been rejected.")
