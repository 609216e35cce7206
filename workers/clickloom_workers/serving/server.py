"""Running the scoring service."""

import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

import uvicorn
from prometheus_client import CollectorRegistry
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError
from clickloom_workers.monitoring.requests import collecting_requests, timed
from clickloom_workers.runtime.logs import configure_logs
from clickloom_workers.serving.app import create_app
from clickloom_workers.serving.deadline import DeadlineProtocol
from clickloom_workers.serving.options import ServeOptions

_STOP_SECONDS = 5  # for requests that are under way


def serve(
    project: Project,
    options: ServeOptions,
    on_listening: Callable[[str], None],
    metrics: CollectorRegistry | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C. `on_listening` is given the service's URL."""
    project.manifest()
    config = uvicorn.Config(
        partial(_app, project, options, metrics is not None),
        factory=True,
        http=DeadlineProtocol,
        workers=options.workers,
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    counting = nullcontext() if metrics is None else collecting_requests(metrics, options.workers)
    with _listen(options) as listener, counting, suppress(KeyboardInterrupt):
        host, port = listener.getsockname()[:2]
        on_listening(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        if options.workers > 1:
            Multiprocess(config, [listener]).run()
        else:
            uvicorn.Server(config).run([listener])


def _app(project: Project, options: ServeOptions, is_timed: bool) -> ASGIApp:
    if options.workers > 1:  # this is a new process
        configure_logs()
    app = create_app(project, options)
    return timed(app) if is_timed else app


def _listen(options: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise ClickloomError(
            f"Cannot listen on {options.host}, port {options.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from error
