import shutil

import pytest

from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from tests.conftest import new_project, read_events

DAY_US = 86_400_000_000
TIGHT = {"counters.memory": "1MiB", "join.memory": "6MiB"}  # many commits, flushes and evictions
RETAINED = TIGHT | {"retention.log": "8d"}


def copy_of(project, folder, settings):
    shutil.copytree(project.state, folder / "state")
    return new_project(folder, settings)


def files_holding(project, needle):
    paths = (path for path in project.state.rglob("*") if path.is_file())
    return [path for path in paths if needle in path.read_bytes()]


@pytest.fixture(scope="session")
def month_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("month") / "events.jsonl"
    write_events(Market(4000, seed=3), path)
    return path


@pytest.fixture(scope="session")
def month(month_file):
    return read_events(month_file)


@pytest.fixture(scope="session")
def whole(month_file, tmp_path_factory):
    """Change only a copy of it."""
    project = new_project(tmp_path_factory.mktemp("whole"), TIGHT)
    ingest(project, [month_file])
    return project


@pytest.fixture(scope="session")
def retained(month_file, tmp_path_factory):
    """Change only a copy of it."""
    project = new_project(tmp_path_factory.mktemp("retained"), RETAINED)
    ingest(project, [month_file])
    return project
