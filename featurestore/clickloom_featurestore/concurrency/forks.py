"""Running Polars from a forked process, where it would wait for threads that were not copied."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path

from clickloom_models.errors import ClickloomError

_IMPORTED_IN = os.getpid()
_PF_FORKNOEXEC = 0x40


def _is_forked() -> bool:
    """On Linux, /proc also shows a fork that happened before this module was imported."""
    with suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags & _PF_FORKNOEXEC:
            return True
    return os.getpid() != _IMPORTED_IN


def fork_safe[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """In a forked process, the call runs in a new interpreter. Its arguments must pickle."""

    @wraps(function)
    def call(*args: Arguments.args, **named: Arguments.kwargs) -> Result:
        if not _is_forked():
            return function(*args, **named)
        # Not multiprocessing, which lets no worker of a Pool start a process.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
        ) as child:
            assert child.stdin and child.stdout
            pickle.dump((call, args, named), child.stdin)
            child.stdin.flush()
            reply = child.stdout.read()
            child.wait()
        if child.returncode:
            raise ClickloomError(
                f"The process that ran {function.__name__} exited with {child.returncode}. "
                "See its error output; -9 usually means that memory ran out."
            )
        result, error = pickle.loads(reply)
        if error is not None:
            raise error
        return result

    return call


def _exit_with_caller() -> None:
    os.read(0, 1)  # returns once the caller's end of the pipe is closed
    os._exit(1)


def _serve_call() -> None:
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # so that nothing printed gets into the reply
        function, args, named = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_exit_with_caller, daemon=True).start()
        try:
            reply = function(*args, **named), None
        except (ClickloomError, OSError) as error:
            pickle.dump((None, error), replies)
        else:
            pickle.dump(reply, replies)


if __name__ == "__main__":
    _serve_call()
