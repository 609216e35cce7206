"""Work that runs beside a replica's pipeline, and that the worker cannot go on without."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event


@contextmanager
def in_background(stop: Event, work: Callable[..., None], *arguments: object) -> Iterator[None]:
    """Run `work` on a thread. `stop` is set when it or the block ends, and its error is raised."""
    with ThreadPoolExecutor(1, work.__name__) as thread:
        task = thread.submit(work, *arguments)
        task.add_done_callback(lambda _: stop.set())
        try:
            yield
        finally:
            stop.set()
    task.result()
