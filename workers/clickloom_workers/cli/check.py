"""The command that looks at files before they are ingested."""

import sys

import click

from clickloom_workers.cli.context import open_project, project_folder
from clickloom_workers.cli.options import FILES, FORMAT, JSON
from clickloom_workers.cli.output import make_console, print_json, progress, say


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
    from clickloom_workers.jobs.ingest import check_ingest
    from clickloom_workers.reading.check import check
    from clickloom_workers.reading.check_summary import summary

    with progress("Reading"):
        if (project_folder() / CONFIG_FILE).exists():
            result = check_ingest(open_project(), files, format=format)
        else:
            result = check(files, format=format)
    if as_json:
        print_json(result)
    else:
        for part in summary(result):
            say(part) if isinstance(part, str) else make_console().print(part)
    if any(file.refusal for file in result.files):
        sys.exit(1)
