"""Commands that read features."""

from pathlib import Path

import click

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.options import JSON, PATH, flag
from clickloom_workers.cli.output import print_json, print_table, progress, say
from clickloom_workers.runtime.tables import shown


@click.command()
@click.option(
    "--output", "-o", type=PATH, required=True, help="A .parquet, .csv, .tsv or .jsonl file."
)
@flag("--predict", help="Add the live model's click_probability, and in_sample.")
@JSON
def export(output: Path, predict: bool, as_json: bool) -> None:
    """Write one row an impression, with its label and every feature as of then."""
    project = open_project()
    from clickloom_workers.jobs.export import export

    with progress("Exporting") as report:
        rows = export(project, output, predict=predict, on_progress=report)
    if as_json:
        print_json({"rows": rows, "path": str(output)})
    else:
        say(f"Wrote {rows:,} rows to {output}.")
        if predict:
            say("Judge the model only on rows where in_sample is false: it has seen the others.")


@click.command()
@click.option("--query", default="")
@click.option("--ad-id", default="")
@click.option("--user-id", default="")
@click.option("--geo", default="")
@click.option("--device", default="")
@click.option("--position", type=click.IntRange(1, 1_000_000), default=1)
@flag("--explain", help="Add what each feature gives to the log odds.")
@JSON
def lookup(position: int, explain: bool, as_json: bool, **fields: str) -> None:
    """Print the features and the prediction for a query, an ad and a user."""
    project = open_project()
    from clickloom_workers.jobs.lookup import lookup

    found = lookup(project, fields, position=position, explain=explain)
    if as_json:
        print_json(found)
        return
    known = [(name, value) for name, value in found.features.items() if value is not None]
    print_table(known, ("feature", "value"))
    say(f"\n{len(found.features) - len(known)} more features are null.")
    if found.model_version is None:
        say("There is no model yet: run `clickloom train`.")
        return
    say(f"Click probability {shown(found.click_probability)} (model {found.model_version})")
    if found.explanation:
        say("")
        print_table(list(found.explanation.items())[:15], ("driven by", "log odds"))


@click.command()
@click.argument("text")
@click.option("--count", type=click.IntRange(1, 10_000), default=20)
@JSON
def neighbors(text: str, count: int, as_json: bool) -> None:
    """Print the words nearest to a text."""
    project = open_project()
    from clickloom_workers.jobs.neighbors import neighbors

    nearest = neighbors(project, text, count)
    if as_json:
        print_json({"neighbors": [{"word": word, "cosine": cosine} for word, cosine in nearest]})
    else:
        print_table(nearest, ("word", "cosine"))
