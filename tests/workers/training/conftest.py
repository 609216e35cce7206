"""One small market, and projects that have ingested part of it."""

import shutil
from itertools import count

import polars as pl
import pytest

from clickloom_featurestore.project import Project
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.traffic import START, clicks_of
from clickloom_workers.training.job import train
from tests.conftest import new_project

DAY_US = 86_400_000_000
START_US = int(START.timestamp()) * 1_000_000
IS_CLICK = pl.col("type") == "click"
QUICK = {"model.trees": 0, "embedding.dimension": 16}
_files = count()


def days(start, stop):
    elapsed = (pl.col("timestamp") - START).dt.total_seconds() / 86_400
    return elapsed.is_between(start, stop, closed="left")


def feed(project, events):
    path = project.folder / f"events{next(_files)}.jsonl"
    events.write_ndjson(path)
    return ingest(project, [path]).added


def copied(project, folder, settings=None):
    shutil.copytree(project.folder, folder)
    return new_project(folder, QUICK | (settings or {}))


@pytest.fixture(scope="session")
def events():
    """24,000 impressions in 12 days, and their clicks."""
    shown = pl.concat(chunk.impressions for chunk in Market(24_000, seed=3, days=12).chunks())
    clicks = clicks_of(shown).select("impression_id", "timestamp", type=pl.lit("click"))
    shown = shown.drop("true_probability", "click_timestamp")
    both = [shown.with_columns(type=pl.lit("impression")), clicks]
    return pl.concat(both, how="diagonal").sort("timestamp", maintain_order=True)


@pytest.fixture(scope="session")
def early(events, tmp_path_factory) -> Project:
    """The first three days, and model 1. Tests change copies of it."""
    project = new_project(tmp_path_factory.mktemp("early"), QUICK)
    feed(project, events.filter(days(0, 3)))
    assert train(project).published
    return project


@pytest.fixture(scope="session")
def whole(events, early, tmp_path_factory) -> Project:
    """All the days, and still model 1."""
    project = copied(early, tmp_path_factory.mktemp("whole") / "project")
    feed(project, events.filter(days(3, 99)))
    return project
