import re
import shlex
import tomllib

import pytest
import typer

from clickloom_featurestore.config import make_settings
from clickloom_workers.cli.main import app
from docs.generate import FOLDER, PAGES

ALL_PAGES = [*sorted(FOLDER.glob("*.md")), *sorted(FOLDER.parent.glob("*.md"))]
each_page = pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("name", PAGES)
def test_generated_page_is_current(name):
    assert (FOLDER / name).read_text() == PAGES[name](), "run `python -m docs.generate`"


@each_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_settings_in_the_docs_are_accepted():
    examples = [block for page in ALL_PAGES for block in blocks(page, "toml")]
    assert len({repr(make_settings(tomllib.loads(example))) for example in examples}) > 3


def test_commands_in_the_docs_use_options_that_exist():
    text = "\n".join(block for page in ALL_PAGES for block in blocks(page, "sh|bash|console"))
    lines = re.findall(r"(?m)^(?:\$ )?(?:\S*/)?clickloom (?:-C \S+ )?(.*)", text)
    assert len(lines) > 20
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in option.opts}
        assert {word for word in words if word.startswith("--")} <= known, line
