import shutil

import pytest
from feast import FeatureStore

from clickloom_featurestore.feast_plugin.repo import create_repo
from clickloom_workers.jobs.ingest import ingest
from tests.conftest import write_lines
from tests.infra.redis_fixture import redis_address  # noqa: F401
from tests.trained import shown, trained  # noqa: F401


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path_factory, monkeypatch):
    """Feast writes a relative path, such as a registry's, here when it has no repo to go by."""
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("cwd"))
    yield
    assert not list(folder.iterdir())


@pytest.fixture(scope="session")
def store(trained):  # noqa: F811
    return FeatureStore(str(trained.folder))


@pytest.fixture(scope="session")
def service(store):
    return store.get_feature_service("click_features")


@pytest.fixture
def copied(trained, tmp_path):  # noqa: F811
    """The trained project's folder, to change."""
    return shutil.copytree(trained.folder, tmp_path / "copy")


@pytest.fixture
def store_of(make_project):
    """A project of these events alone, with plain sums, and its Feast store."""

    def make(events, settings=None):
        project = make_project({"counters.half_life": "none"} | (settings or {}))
        create_repo(project)
        if events:
            ingest(project, [write_lines(project.folder / "events.jsonl", events)])
        return project, FeatureStore(str(project.folder))

    return make
