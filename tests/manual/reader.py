"""Someone who does what a page says."""

import re
import shlex
import subprocess
from collections import deque
from pathlib import Path

from tests.conftest import wait_until
from tests.manual.pages import steps
from tests.processes import Process, run

_SERVICE = re.compile(r"\b(serve|worker(?!.*--until-caught-up)|train .*--(every|cron))\b")
_STARTED = re.compile(r'"event": "(starting|started|recovered)"')
# Whatever else a page names is somebody's real host or folder.
_ELSEWHERE = re.compile(
    r"://(?!/|127\.0\.0\.1:)|localhost|(?<!127\.0\.0\.1):\d{4}\b|[ \"']/(mnt|etc|var|srv|opt)/"
)


class Reader:
    """`ours` maps each host, path or size that a page makes up to one that the test has."""

    def __init__(self, page, ours):
        self.page, self.ours, self.steps = page, ours, deque(steps(page))
        self.names, self.printed, self.services = {}, {}, {}

    def through(self, text):
        """Take the steps up to the next that holds this text, and that one."""
        while text not in self._take():
            pass

    def to_the_end(self):
        while self.steps:
            self._take()

    def stop_services(self):
        for process in self.services:
            process.terminate()
        while self.services:
            process, log = self.services.popitem()
            with process:
                assert process.wait() == 0, log.read_text()

    def _take(self):
        kind, written, path = self.steps.popleft()
        text = written
        for theirs, ours in self.ours.items():
            text = text.replace(theirs, str(ours))
        assert not _ELSEWHERE.search(text), f"{self.page} needs a stand-in for this: {text}"
        if kind == "python":
            exec(compile(text, self.page, "exec"), self.names)
        elif kind == "sh":
            self.printed[shlex.join(shlex.split(written, comments=True))] = self._run(text)
        else:
            Path(path).parent.mkdir(exist_ok=True)
            with Path(path).open("a" if kind == "append" else "w") as file:
                file.write(text)
        return written

    def _run(self, command):
        words = [re.sub("^~/", "", word) for word in shlex.split(command, comments=True)]
        if words[0] not in ("clickloom", "feast", "faust"):
            result = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
        elif _SERVICE.search(" ".join(words)):
            return self._start(words)
        else:
            result = run(words)
        expected = re.search(r"# exits (\d)", command)
        assert result.returncode == int(expected[1] if expected else 0), result
        assert "Traceback" not in result.stderr, result.stderr
        return result.stdout

    def _start(self, words):
        log = Path(f"service-{len(self.steps)}.log").absolute()
        log.touch()
        process = Process(words, stdout=log, stderr=log)
        self.services[process] = log
        if words[0] == "clickloom":
            wait_until(lambda: _STARTED.search(log.read_text()) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return log.read_text()
