"""The command that scores ads over HTTP."""

import os
import signal
from pathlib import Path

import click

from clickloom_models.errors import ClickloomError
from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.options import (
    METRICS_HOST,
    METRICS_PORT,
    PATH,
)
from clickloom_workers.cli.service import service
from clickloom_workers.runtime.logs import log_event
from clickloom_workers.serving.options import TOKEN_VARIABLE, ServeOptions


@click.command()
@click.option("--host", default=ServeOptions.host, help="Off loopback, it needs a token.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=ServeOptions.port, help="0 takes a free one."
)
@click.option("--token-file", type=PATH, help=f"Holds the bearer token; or set {TOKEN_VARIABLE}.")
@click.option(
    "--max-ads", type=click.IntRange(1), default=ServeOptions.max_ads, help="In one request."
)
@click.option("--max-body-bytes", type=click.IntRange(1), default=ServeOptions.max_body_bytes)
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    default=ServeOptions.workers,
    help="Processes, each using one core.",
)
@METRICS_PORT
@METRICS_HOST
def serve(
    host: str,
    port: int,
    token_file: Path | None,
    max_ads: int,
    max_body_bytes: int,
    workers: int,
    metrics_port: int | None,
    metrics_host: str,
) -> None:
    """Score ads over HTTP: POST /score, described by /openapi.json."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token_file and not (token := token_file.read_text(errors="replace").strip()):
        raise ClickloomError(f"{token_file} is empty. Write the token into it.")
    options = ServeOptions(host, port, token, max_ads, max_body_bytes, workers)
    project = open_project()
    from clickloom_workers.serving.server import serve

    def announce(url: str) -> None:
        log_event("started", f"Scoring at {url}/score", url=url)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or uvicorn ends the process
    with service(project, "server", metrics_host, metrics_port) as registry:
        serve(project, options, announce, registry)
    log_event("stopped", "The server has stopped.")
