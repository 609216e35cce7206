"""A real Redis or Valkey on loopback, for tests and benchmarks."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from clickloom_models.errors import ClickloomError

HOST = "127.0.0.1"


class NoRedisError(ClickloomError):
    """This machine has no server to run. One that fails to start is another error."""


def free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def wait_for_port(port: int, process: subprocess.Popen, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if not probe.connect_ex((HOST, port)):
                return
        time.sleep(0.02)
    raise ClickloomError(f"{process.args} did not come to listen on port {port}.")


@contextmanager
def running_redis() -> Iterator[str]:
    """Its host:port. It keeps nothing on disk."""
    if not (program := shutil.which("redis-server") or shutil.which("valkey-server")):
        raise NoRedisError("Neither redis-server nor valkey-server is on PATH. Install one.")
    port = free_port()
    command = [program, "--bind", HOST, "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process,
    ):
        try:
            wait_for_port(port, process)
            yield f"{HOST}:{port}"
        finally:
            process.kill()
