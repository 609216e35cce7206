"""Commands in processes of their own, forked from one that has imported the slow libraries.

That spares each start seconds. clickloom itself is imported afresh, and the process can be killed
like any other. To test start-up or exit, or a variable that a library reads as it is imported, use
`subprocess`.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

# Not Polars, whose threads would be missing after a fork.
_LIBRARIES = [
    "feast",
    "numba.cpython.charseq",
    "numba.np.arraymath",
    "pyarrow.compute",
    "scipy.linalg",
    "sklearn.cluster",
    "sklearn.metrics",
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(_LIBRARIES)


def _main(command, folder, environment, outputs):
    gc.freeze()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the fork server ignores it
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        if path:
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if command[0] == "python":
        sys.argv = command[1:]
        runpy.run_path(command[1], run_name="__main__")
    else:
        sys.argv = command
        entry_points(group="console_scripts")[command[0]].load()()


class Process:
    """As `subprocess.Popen`, for `clickloom`, `feast` or `python FILE`. Outputs are paths."""

    def __init__(self, command, cwd=".", environment=None, stdout=None, stderr=None):
        self.args = [str(word) for word in command]
        setting = Path(cwd).absolute(), os.environ | (environment or {}), (stdout, stderr)
        self._process = _context.Process(target=_main, args=(self.args, *setting))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=300):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(command, cwd=".", environment=None):
    """As `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        with Process(command, cwd, environment, *outputs) as process:
            code = process.wait()
        return subprocess.CompletedProcess(process.args, code, *map(Path.read_text, outputs))
