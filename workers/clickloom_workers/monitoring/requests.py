"""Counting and timing the scoring service's requests."""

import os
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from functools import cache
from tempfile import TemporaryDirectory

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.multiprocess import MultiProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = Histogram(
    "clickloom_score_request_seconds",
    "Requests to /score, by HTTP status",
    ["status"],
    buckets=(0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1),
    registry=None,
)


def timed(app: ASGIApp) -> ASGIApp:
    histogram = cache(_SECONDS.labels)
    for status in (200, 500, 503):  # a rate misses the first count of a new series
        histogram(status)

    async def timed_app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != "/score":
            return await app(scope, receive, send)
        began_s = time.perf_counter()

        def observing(message: Message) -> Awaitable[None]:
            if "status" in message:
                histogram(message["status"]).observe(time.perf_counter() - began_s)
            return send(message)

        await app(scope, receive, observing)

    return timed_app


@contextmanager
def collecting_requests(registry: CollectorRegistry, processes: int) -> Iterator[None]:
    """Several processes, started within the block, count in files that a scrape adds up."""
    if processes == 1:
        registry.register(_SECONDS)
        yield
        return
    with TemporaryDirectory(prefix="clickloom-metrics-") as folder:
        os.environ[_FOLDER_VARIABLE] = folder
        MultiProcessCollector(registry, folder)
        try:
            yield
        finally:
            del os.environ[_FOLDER_VARIABLE]
