"""Commands that read features."""

from pathlib import Path
from typing import Annotated

import typer

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.output import Json, print_json, print_table, progress, say, shown


def export(
    context: typer.Context,
    output: Annotated[Path, typer.Option("--output", "-o", help="The Parquet file to write.")],
    predict: Annotated[
        bool, typer.Option("--predict", help="Add click_probability from the current model.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write one row an impression, with its label and every feature as of then."""
    project = open_project(context)
    from clickloom_workers.jobs.export import export

    with progress("Exporting"):
        rows = export(project, output, predict=predict)
    if as_json:
        print_json({"rows": rows, "path": str(output)})
    else:
        say(f"Wrote {rows:,} rows to {output}.")


def lookup(
    context: typer.Context,
    query: str = "",
    ad_id: str = "",
    user_id: str = "",
    geo: str = "",
    device: str = "",
    position: Annotated[int, typer.Option(min=1, max=1_000_000)] = 1,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add what each feature gives to the log odds.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the features and the prediction for a query, an ad and a user."""
    project = open_project(context)
    from clickloom_workers.jobs.lookup import lookup

    fields = {"query": query, "ad_id": ad_id, "user_id": user_id, "geo": geo, "device": device}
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


def neighbors(
    context: typer.Context,
    text: str,
    count: Annotated[int, typer.Option(min=1, max=10_000)] = 20,
    as_json: Json = False,
) -> None:
    """Print the words nearest to a text."""
    project = open_project(context)
    from clickloom_featurestore.matrix import MatrixReader
    from clickloom_models.errors import ClickloomError

    project.manifest()
    if not (nearest := MatrixReader(project.matrix).neighbors(text, count)):
        raise ClickloomError(
            f"No word of {text!r} has a vector. A word gets one when it has been in "
            f"{project.settings.embedding.min_count} impressions (embedding.min_count)."
        )
    if as_json:
        print_json({"neighbors": [{"word": word, "cosine": cosine} for word, cosine in nearest]})
    else:
        print_table(nearest, ("word", "cosine"))
