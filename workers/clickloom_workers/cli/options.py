"""The options and arguments that several commands take."""

from functools import partial
from pathlib import Path

import click

flag = partial(click.option, is_flag=True)

PATH = click.Path(path_type=Path)
JSON = flag("--json", "as_json", help="Print the result as one JSON object.")
FILES = click.argument("files", nargs=-1, required=True)
FORMAT = click.option(
    "--format", metavar="LAYOUT", help="metarank or ubi, for events in those layouts."
)
METRICS_PORT = click.option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    help="Export Prometheus metrics here; 0 takes a free port.",
)
METRICS_HOST = click.option(
    "--metrics-host", default="127.0.0.1", help="0.0.0.0 lets other machines scrape them."
)
