"""Real workers as a cluster's hosts, each with its own state folder and process group."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil

from clickloom_featurestore.log.manifest import read_manifest
from tests.conftest import COMMAND, new_project


class Host:
    def __init__(self, folder, settings, *arguments):
        self.project, self.arguments, self.process = new_project(folder, settings), arguments, None

    def start(self):
        command = [*COMMAND, "-C", self.project.folder, "worker", "--cluster", *self.arguments]
        with (self.project.folder / "stderr").open("a") as errors:
            self.process = subprocess.Popen(command, stderr=errors, start_new_session=True)
        return self

    @property
    def errors(self):
        return (self.project.folder / "stderr").read_text()

    @property
    def event_counts(self):
        return read_manifest(self.project.log).event_counts

    def assert_running(self):
        assert self.process.poll() is None, f"exit {self.process.returncode}: {self.errors}"

    def children(self):
        return [
            child
            for child in psutil.Process(self.process.pid).children()
            if child.status() != psutil.STATUS_ZOMBIE and "spawn_main" in " ".join(child.cmdline())
        ]

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process is not None and self.process.returncode is None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(120) in (0, -signal.SIGTERM), self.errors  # the latter in start-up
