"""Child processes that are started again if killed, and that end when their parent does."""

import logging
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from threading import Event, Thread
from typing import Any, Self

from clickloom_models.errors import ClickloomError
from clickloom_workers.runtime.logs import configure_logs

_GRACE_S = 20
_log = logging.getLogger(__name__)


def _main(target: Callable[..., None], arguments: tuple[Any, ...], parent: Connection) -> None:
    configure_logs()
    stop = Event()

    def stop_with_parent() -> None:
        wait([parent])  # the parent never writes, so this returns when it closes the pipe
        stop.set()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C goes to the parent too
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    Thread(target=stop_with_parent, daemon=True).start()
    try:
        target(stop, *arguments)
    except ClickloomError as error:
        parent.send(str(error))
        raise SystemExit(1) from error
    except Exception as error:
        _log.exception("A child process failed.")
        raise SystemExit(1) from error


class Children:
    """Runs `target(stop, *arguments)` in `count` processes. A failure in one sets `stop`."""

    def __init__(
        self, count: int, stop: Event, target: Callable[..., None], *arguments: Any
    ) -> None:
        self._count, self._stop, self._work = count, stop, (target, arguments)
        self._running: dict[BaseProcess, Connection] = {}
        self._failure: str | None = None
        self._leaving = Event()
        self._watcher = Thread(target=self._watch, name="children")

    def __enter__(self) -> Self:
        self._watcher.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._leaving.set()
        self._watcher.join()
        for pipe in self._running.values():
            pipe.close()
        for process in self._running:
            process.join(_GRACE_S)
            process.kill()
        if self._failure and failure is None:
            raise ClickloomError(self._failure)

    def _watch(self) -> None:
        context = multiprocessing.get_context("spawn")
        while not self._stop.is_set():
            while len(self._running) < self._count:
                ours, theirs = context.Pipe()
                started = context.Process(target=_main, args=(*self._work, theirs), daemon=True)
                started.start()
                theirs.close()
                self._running[started] = ours
            if self._leaving.wait(0.25):
                return
            for process in [each for each in self._running if not each.is_alive()]:
                with self._running.pop(process) as pipe:
                    self._ended(process, pipe)

    def _ended(self, process: BaseProcess, pipe: Connection) -> None:
        if process.exitcode != 1:
            _log.warning(
                "Process %s ended with %s; starting another.", process.pid, process.exitcode
            )
            return
        try:
            self._failure = pipe.recv()
        except EOFError:
            self._failure = f"Process {process.pid} failed with the error above."
        self._stop.set()
