import re
import tomllib

import pytest

from clickloom_featurestore.settings.loading import make_settings
from clickloom_workers.jobs.init import commented_settings
from docs import generate
from tests.manual.pages import PAGES, blocks


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("name", generate.PAGES)
def test_generated_page_is_current(name):
    assert PAGES[name].read_text() == generate.PAGES[name](), "run `python -m docs.generate`"


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_settings_in_the_docs_can_be_pasted_into_a_new_project():
    examples = [text for name in PAGES for language, text in blocks(name) if language == "toml"]
    pasted = (tomllib.loads(commented_settings() + example) for example in examples)
    assert len({repr(make_settings(each)) for each in pasted}) > 3
