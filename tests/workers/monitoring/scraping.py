"""Running a command with metrics, and reading them and its log."""

import json
import subprocess
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import COMMAND, wait_until

fetch = build_opener(ProxyHandler({})).open


def parsed(text):
    """Each series, as Prometheus writes it, with its value."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = ",".join(f'{key}="{value}"' for key, value in sample.labels.items())
            found[sample.name + (labels and f"{{{labels}}}")] = sample.value
    return found


class Service:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def entries(self):
        """This fails on any line that is not JSON."""
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    def event(self, name):
        def found():
            is_running = self.process.poll() is None
            entry = next((each for each in self.entries if each.get("event") == name), None)
            assert entry or is_running, self.entries
            return entry

        return wait_until(found, every_s=0.1)

    def scrape(self):
        with fetch(self.event("exporting")["url"], timeout=60) as response:
            return parsed(response.read().decode())

    def await_metric(self, series, condition):
        wait_until(lambda: condition(self.scrape().get(series, -1)), every_s=0.25)


@contextmanager
def running(project, *arguments):
    command = [*COMMAND, "-C", project.folder, *arguments, "--metrics-port", "0"]
    log = project.folder / f"{arguments[0]}.log"
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            yield Service(process, log)
        finally:
            process.terminate()
