"""Running the scoring service."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import uvicorn
from uvicorn.supervisors import Multiprocess

from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError
from clickloom_workers.serving.app import create_app
from clickloom_workers.serving.options import ServeOptions

_STOP_SECONDS = 5  # for requests that are under way


def serve(project: Project, options: ServeOptions, on_listening: Callable[[str], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. `on_listening` is given the service's URL."""
    project.manifest()
    config = uvicorn.Config(
        partial(create_app, project, options),
        factory=True,
        workers=options.workers,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    with _listen(options) as listener, suppress(KeyboardInterrupt):
        host, port = listener.getsockname()[:2]
        on_listening(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        if options.workers > 1:
            Multiprocess(config, [listener]).run()
        else:
            uvicorn.Server(config).run([listener])


def _listen(options: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise ClickloomError(
            f"Cannot listen on {options.host}, port {options.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from error
