"""The HTTP endpoint that Prometheus scrapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError
from clickloom_workers.monitoring.collectors import (
    Source,
    StateCollector,
    age_metrics,
    model_metrics,
    stream_metrics,
)
from clickloom_workers.runtime.logs import log_event

Exporter = Literal["worker", "relay", "trainer", "server"]
# A worker reports the model too, for training that runs as a job and cannot be scraped.
_SOURCES: dict[Exporter, tuple[Source, ...]] = {
    "worker": (age_metrics, stream_metrics, model_metrics),
    "relay": (),  # a host that only joins keeps no state
    "trainer": (model_metrics,),
    "server": (age_metrics, model_metrics),
}


@contextmanager
def exporting(
    project: Project, exporter: Exporter, host: str, port: int
) -> Iterator[CollectorRegistry]:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(StateCollector(project, _SOURCES[exporter]))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise ClickloomError(
            f"Cannot export metrics on {host!r}, port {port}: {error}. "
            "Choose another --metrics-host or --metrics-port."
        ) from error
    url = f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
    log_event("exporting", f"Metrics are at {url}", url=url)
    try:
        yield registry
    finally:
        server.shutdown()
        server.server_close()
