"""The command that looks at files before they are ingested."""

import json
import sys
from typing import TYPE_CHECKING

import click

from clickloom_workers.cli.context import open_project, project_folder
from clickloom_workers.cli.options import FILES, FORMAT, JSON
from clickloom_workers.cli.output import print_json, print_table, progress, say

if TYPE_CHECKING:
    from clickloom_workers.reading.check import Check

_MOST_SHOWN = 12


@click.command()
@FILES
@FORMAT
@JSON
def check(files: tuple[str, ...], format: str | None, as_json: bool) -> None:
    """Show how files would be read, and suggest settings. Changes nothing.

    FILES are files, folders, globs or URLs, or - for standard input.

    Outside a project it uses the default settings. It exits with 1 if ingest would refuse a file.
    """
    from clickloom_featurestore.settings.loading import CONFIG_FILE
    from clickloom_workers.reading.check import check

    settings = open_project().settings if (project_folder() / CONFIG_FILE).exists() else None
    with progress("Reading"):
        result = check(files, settings, format=format)
    if as_json:
        print_json(result)
    else:
        _print_columns(result)
        _print_counts(result)
        _print_clicks(result)
        _print_advice(result)
    if any(file.refusal for file in result.files):
        sys.exit(1)


def _print_columns(result: "Check") -> None:
    previous = None
    for file in result.files:
        say(f"{file.name}: {file.records:,} records")
        if file.fields != previous and file.records:
            rows = [(field, ", ".join(columns)) for field, columns in file.fields.items()]
            print_table(rows, ("field", "read from"))
            more = len(file.unused) - _MOST_SHOWN
            names = ", ".join(file.unused[:_MOST_SHOWN]) + (f" and {more} more" if more > 0 else "")
            say(f"Not used: {names}\n" if names else "")
            previous = file.fields


def _print_counts(result: "Check") -> None:
    rejected = sum(each.records for each in result.rejected)
    counts = result.impressions, result.clicks, result.ads, result.ignored, rejected
    print_table(zip(("impressions", "clicks", "ads", "ignored", "rejected"), counts, strict=True))
    if result.first_time:
        say(f"From {result.first_time:%F %T} to {result.last_time:%F %T} UTC")
    if result.ignored_types:
        say("")
        print_table(result.ignored_types.items(), ("ignored type", "records"))
    for each in result.rejected:
        say(f"\nRejected, {each.cause}: {each.records:,}\n  {each.example}")


def _print_clicks(result: "Check") -> None:
    if result.positions:
        say("")
        rows = [
            (at.position, at.impressions, at.clicks, f"{at.click_rate:.2%}")
            for at in result.positions[:_MOST_SHOWN]
        ]
        print_table(rows, ("position", "impressions", "clicks", "click rate"))
        if len(result.positions) > _MOST_SHOWN:
            say(f"Positions go on to {result.positions[-1].position}.")
    if result.join_rate is not None:
        say(
            f"\n{result.join_rate:.1%} of clicks have their impression in these files, "
            f"{result.in_window_rate:.1%} within join.window."
        )
    if result.click_delays_s:
        delays = (f"{name} {seconds:,.1f}" for name, seconds in result.click_delays_s.items())
        say(f"Click delays in seconds: {', '.join(delays)}")


def _print_advice(result: "Check") -> None:
    for file in result.files:
        if file.refusal:
            say(f"\nIngest would refuse this: {file.refusal}")
    tables: dict[str, list[str]] = {}
    for key, value in result.suggested_settings.items():
        *table, name = key.split(".", 2)
        line = f"{name} = {json.dumps(value, ensure_ascii=False)}"
        tables.setdefault(".".join(table), []).append(line)
    if tables:
        say("\nSuggested for clickloom.toml:")
    for name, lines in sorted(tables.items()):
        say("\n".join([f"\n[{name}]", *lines]))
