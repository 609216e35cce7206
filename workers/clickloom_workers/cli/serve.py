"""The command that scores ads over HTTP."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from clickloom_models.errors import ClickloomError
from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.service import LOOPBACK, MetricsHost, MetricsPort, service
from clickloom_workers.monitoring.logs import log_event
from clickloom_workers.serving.options import TOKEN_VARIABLE, ServeOptions


def serve(
    context: typer.Context,
    host: Annotated[str, typer.Option(help="Off loopback, it needs a token.")] = ServeOptions.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes a free one.")
    ] = ServeOptions.port,
    token_file: Annotated[
        Path | None, typer.Option(help=f"Holds the bearer token; or set {TOKEN_VARIABLE}.")
    ] = None,
    max_ads: Annotated[int, typer.Option(min=1, help="In one request.")] = ServeOptions.max_ads,
    max_body_bytes: Annotated[int, typer.Option(min=1)] = ServeOptions.max_body_bytes,
    workers: Annotated[
        int, typer.Option(min=1, max=256, help="Processes, each using one core.")
    ] = ServeOptions.workers,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
) -> None:
    """Score ads over HTTP: POST /score, described by /openapi.json."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token_file and not (token := token_file.read_text(errors="replace").strip()):
        raise ClickloomError(f"{token_file} is empty. Write the token into it.")
    options = ServeOptions(host, port, token, max_ads, max_body_bytes, workers)
    project = open_project(context)
    from clickloom_workers.serving.server import serve

    def announce(url: str) -> None:
        log_event("started", f"Scoring at {url}/score", url=url)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or uvicorn ends the process
    with service(project, "server", metrics_host, metrics_port) as registry:
        serve(project, options, announce, registry)
    log_event("stopped", "The server has stopped.")
