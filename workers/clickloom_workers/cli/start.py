"""Commands that make a project."""

import shlex
import shutil
import sys
from pathlib import Path

import click

from clickloom_workers.cli.context import project_folder
from clickloom_workers.cli.options import JSON, PATH
from clickloom_workers.cli.output import print_json, print_table, progress, say
from clickloom_workers.runtime.tables import shown


def _command(folder: Path) -> str:
    """How the user can run clickloom on this project, as they would type it."""
    program = (
        "clickloom" if shutil.which("clickloom") else Path(sys.executable).with_name("clickloom")
    )
    return shlex.join([str(program), "-C", str(folder)])


@click.command()
@click.argument("folder", type=PATH, default=".")
def init(folder: Path) -> None:
    """Make a project: commented settings and an applied Feast repo."""
    from clickloom_workers.jobs.init import init_project

    init_project(folder := project_folder() / folder)
    say(f"The project is ready. Next: {_command(folder)} ingest FILE")


@click.command()
@click.argument("folder", type=PATH, default="clickloom-demo")
@click.option("--impressions", type=click.IntRange(20_000), default=200_000)
@JSON
def demo(folder: Path, impressions: int, as_json: bool) -> None:
    """Simulate, ingest, train and look up through Feast, with no server."""
    with progress("1/6 Making a project and its Feast repo"):
        from clickloom_workers.jobs.demo import claim_folder, ranked_page
        from clickloom_workers.jobs.ingest import ingest
        from clickloom_workers.jobs.init import init_project
        from clickloom_workers.report.page import write_report
        from clickloom_workers.simulator.market import Market
        from clickloom_workers.simulator.output import write_events
        from clickloom_workers.training.job import train

        events = claim_folder(folder := project_folder() / folder)
        project = init_project(folder)
    with progress(f"2/6 Simulating {impressions:,} impressions"):
        write_events(Market(impressions), events)
    with progress("3/6 Ingesting (a first run also compiles the kernels)") as report:
        ingest(project, [events], on_progress=report)
    with progress("4/6 Training the click model") as report:
        model = train(project, on_progress=report)
    with progress("5/6 Looking up a page of ads through Feast"):
        page = ranked_page(project)
    with progress("6/6 Drawing the report") as report:
        write_report(project, charts := folder / "report.html", report)
    if as_json:
        print_json(page._asdict() | {"model": model, "report": str(charts)})
        return
    say(f'\nAds for "{page.query}" and user {page.user_id}, the likeliest click first:\n')
    header = (
        "ad",
        "title",
        "P(click)",
        "query-ad COEC",
        "views",
        "advertiser COEC",
        "title cosine",
    )
    print_table((list(ad.values()) for ad in page.ads), header)
    say(
        f"\nModel {model.version}, on the newest impressions, before it was refitted to them: AUC "
        f"{shown(model.auc)}, log loss {shown(model.log_loss)}, predicted over observed clicks "
        f"{shown(model.calibration)}.\nIts charts are in {charts}.\n\nTry next:"
    )
    keys = ["--query", page.query, "--ad-id", page.ads[0]["ad_id"], "--user-id", page.user_id]
    for arguments in (
        ["lookup", *keys, "--explain"],
        ["neighbors", page.query],
        ["export", "--predict", "-o", "features.parquet"],
        ["status"],
    ):
        say(f"  {_command(folder)} {shlex.join(arguments)}")
