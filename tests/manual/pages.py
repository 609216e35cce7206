"""The pages of the manual, and the steps that their fenced blocks tell a reader to take."""

import re
import shlex
from textwrap import dedent
from typing import NamedTuple

from docs.generate import FOLDER

PAGES = {page.name: page for page in sorted([*FOLDER.glob("*.md"), *FOLDER.parent.glob("*.md")])}
# CONTRIBUTING.md lists these too.
NOT_RUN = re.compile(r"(docker|kubectl|make|pip) |python (-m benchmarks|benchmarks/)")


class Step(NamedTuple):
    kind: str  # "sh", "python", "write" or "append"
    text: str
    path: str = ""


def blocks(name):
    found = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", PAGES[name].read_text())
    return [(language, dedent(text)) for language, text in found]


def commands(text):
    """Each line, with the lines that its quotes or backslashes run on to."""
    command = ""
    for line in text.splitlines(keepends=True):
        command += line.removesuffix("\\\n")
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue
        if command.endswith("\n"):
            yield from [command.strip()] if words else []
            command = ""
    assert not command, f"a quote is left open in {command}"


def steps(name):
    """A block that starts with `# FILE` or `# Add to FILE` goes into that file."""
    for language, text in blocks(name):
        if file := re.match(r"# (Add to )?(\S+\.(?:py|toml|yaml))\n", text):
            yield Step("append" if file[1] else "write", text, file[2])
        elif language == "python":
            yield Step("python", text)
        elif language in ("sh", "bash"):
            yield from (Step("sh", each) for each in commands(text) if not NOT_RUN.match(each))
