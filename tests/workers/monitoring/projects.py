"""Projects to look into, which tests read and do not change, and the programs that look."""

import os
import shutil
from functools import cache

import polars as pl
import pytest

from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.traffic import clicks_of
from clickloom_workers.training.job import train
from clickloom_workers.training.scoring import score_live
from tests.conftest import new_project
from tests.workers.training.conftest import IS_CLICK, QUICK, copied, days, feed

QUERY = "</bdi></table><script>document.title='x'</script> \x1b[2j [red]zebra"
TITLE = '"><img src=x onerror=alert(1)> {{ 7 * 7 }} &amp; \x1b]0;t\x07'


def program(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return name


@cache
def events():
    """Every twentieth impression has the query and the title above."""
    shown = pl.concat(chunk.impressions for chunk in Market(24_000, seed=3, days=12).chunks())
    clicks = clicks_of(shown).select("impression_id", "timestamp", type=pl.lit("click"))
    odd = {"query": QUERY, "title": TITLE, "ad_id": "odd"}
    shown = shown.drop("true_probability", "click_timestamp").with_columns(
        pl.when(pl.int_range(pl.len()) % 20 == 0).then(pl.lit(text)).otherwise(name).alias(name)
        for name, text in odd.items()
    )
    both = [shown.with_columns(type=pl.lit("impression")), clicks]
    return pl.concat(both, how="diagonal").sort("timestamp", maintain_order=True)


@cache  # each conftest that imports a fixture has its own
def _healthy(parent):
    project = new_project(parent / "healthy", QUICK)
    feed(project, events().filter(days(0, 5)))
    assert train(project).published
    feed(project, events().filter(days(5, 10)))
    assert score_live(project)
    return project


@cache
def _cut(parent):
    project = copied(_healthy(parent), parent / "cut")
    feed(project, events().filter(days(10, 12), ~IS_CLICK))
    assert train(project).outcome == "unfit"
    return project


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    """Ten days, and a model fitted to the first five and scored on the rest."""
    return _healthy(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def cut(tmp_path_factory):
    """Then two days without a click."""
    return _cut(tmp_path_factory.getbasetemp())
