"""A project with a Feast repo, a simulated log and a model, which tests read and do not change."""

from functools import cache

import pytest

from clickloom_featurestore.feast_plugin.repo import create_repo
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.training.job import train
from tests.conftest import new_project


@cache  # each conftest that imports the fixture has its own
def _trained(market_file):
    project = new_project(market_file.parent / "trained", {"train.positions": "all"})
    create_repo(project)
    ingest(project, [market_file])
    assert train(project).published
    return project


@pytest.fixture(scope="session")
def trained(market_file):
    return _trained(market_file)


@pytest.fixture(scope="session")
def shown(market_events):
    return [event for event in market_events if event["type"] == "impression"]


def keys_of(impressions):
    return [
        {key: row.get(key) or "" for key in ("user_id", "query", "ad_id")} for row in impressions
    ]


def impression(second, **fields):
    at = f"2026-03-01T10:{second // 60:02}:{second % 60:02}Z"
    return {
        "type": "impression",
        "impression_id": f"i{second}",
        "timestamp": at,
        "position": 1,
    } | fields
