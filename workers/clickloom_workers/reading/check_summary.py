"""The result of `check`, as lines and tables for a person to read."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from clickloom_workers.runtime.tables import make_table

if TYPE_CHECKING:
    from rich.table import Table

    from clickloom_workers.reading.check import Check

Parts = Iterator["str | Table"]
_MOST_SHOWN = 12


def summary(result: Check) -> Parts:
    for section in (_columns, _counts, _clicks, _advice):
        yield from section(result)


def _columns(result: Check) -> Parts:
    previous = None
    for file in result.files:
        yield f"{file.name}: {file.records:,} records"
        if file.fields != previous and file.records:
            rows = [(field, ", ".join(columns)) for field, columns in file.fields.items()]
            yield make_table(rows, ("field", "read from"))
            more = len(file.unused) - _MOST_SHOWN
            names = ", ".join(file.unused[:_MOST_SHOWN]) + (f" and {more} more" if more > 0 else "")
            yield f"Not used: {names}\n" if names else ""
            previous = file.fields


def _counts(result: Check) -> Parts:
    rejected = sum(each.records for each in result.rejected)
    counts = result.impressions, result.clicks, result.ads, result.ignored, rejected
    yield make_table(
        zip(("impressions", "clicks", "ads", "ignored", "rejected"), counts, strict=True)
    )
    if result.first_time:
        yield f"From {result.first_time:%F %T} to {result.last_time:%F %T} UTC"
    if result.ignored_types:
        yield ""
        yield make_table(result.ignored_types.items(), ("ignored type", "records"))
    for each in result.rejected:
        yield f"\nRejected, {each.cause}: {each.records:,}\n  {each.example}"


def _clicks(result: Check) -> Parts:
    if result.positions:
        yield ""
        rows = [
            (at.position, at.impressions, at.clicks, f"{at.click_rate:.2%}")
            for at in result.positions[:_MOST_SHOWN]
        ]
        yield make_table(rows, ("position", "impressions", "clicks", "click rate"))
        if len(result.positions) > _MOST_SHOWN:
            yield f"Positions go on to {result.positions[-1].position}."
    if result.join_rate is not None:
        yield (
            f"\n{result.join_rate:.1%} of clicks have their impression in these files, "
            f"{result.in_window_rate:.1%} within join.window."
        )
    if result.click_delays_s:
        delays = (f"{name} {seconds:,.1f}" for name, seconds in result.click_delays_s.items())
        yield f"Click delays in seconds: {', '.join(delays)}"


def _advice(result: Check) -> Parts:
    for file in result.files:
        if file.refusal:
            yield f"\nIngest would refuse this: {file.refusal}"
    yield from (f"\nWarning: {warning}" for warning in result.warnings)
    tables: dict[str, list[str]] = {}
    for key, value in result.suggested_settings.items():
        *table, name = key.split(".", 2)
        line = f"{name} = {json.dumps(value, ensure_ascii=False)}"
        tables.setdefault(".".join(table), []).append(line)
    if tables:
        yield "\nSuggested for clickloom.toml:"
    for name, lines in sorted(tables.items()):
        yield "\n".join([f"\n[{name}]", *lines])
