"""Posting JSON to a server of our own, on loopback."""

import http.client
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.timing import BenchmarkError, Child
from infra.redis_server import HOST, free_port, wait_for_port


@contextmanager
def posting(command: list[object], path: str) -> Iterator[Callable[[object], Any]]:
    port = free_port()
    with Child([*command, "--host", HOST, "--port", port]) as server:
        connection = http.client.HTTPConnection(HOST, port)

        def post(body: object) -> Any:
            connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise BenchmarkError(response.read().decode())
            return json.loads(response.read())

        wait_for_port(port, server.process)
        yield post
        connection.close()
