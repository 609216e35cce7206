"""The progress bar of a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

OnProgress = Callable[[int, int], None]  # is given (done, total)


def ignore_progress(done: int, total: int) -> None:
    """Unlike a lambda it can be pickled, which `fork_safe` jobs need."""


@contextmanager
def terminal_bar(label: str) -> Iterator[OnProgress]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bars:
        task = bars.add_task(label, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)
        bars.update(task, completed=1, total=1)
