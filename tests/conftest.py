import gc
import gzip
import json
import os
import sys
import time
from itertools import count
from pathlib import Path

import hypothesis
import pytest

from clickloom_featurestore.project import Project
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from tests.infra.broker_fixture import broker, pytest_xdist_setupnodes  # noqa: F401
from tests.processes import Process, run
from tests.scheduling import pytest_collection_modifyitems  # noqa: F401

pytest.register_assert_rewrite("tests.verify")
# A busy machine, or a kernel that is being compiled, is no failure.
hypothesis.settings.register_profile(
    "patient", deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("patient")

DATA = Path(__file__).parents[2] / "shared" / "data"
COMMAND = [sys.executable, "-m", "clickloom_workers"]
SMALL = {"counters.memory": "16MiB", "join.memory": "48MiB", "embedding.capacity": 8192}


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the libraries


def public_data(name):
    if not (DATA / name).exists():
        pytest.skip(f"the public data set {name} is not in ../shared/data")
    return DATA / name


def read_events(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return [json.loads(line) for line in file]


def write_lines(path, events):
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    return path


def new_project(folder, settings=None):
    """A project with small tables and no Feast repo. Settings have dotted keys."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in (SMALL | (settings or {})).items())
    (folder / "clickloom.toml").write_text("".join(lines))
    return Project.open(folder)


def clickloom(folder, *arguments, check=True, environment=None):
    """Run the command in a process of its own."""
    result = run(["clickloom", "-C", folder, *arguments], environment=environment)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == 0 or not check, result.stderr
    return result


def wait_until(condition, seconds=180, every_s=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(every_s)
    return result


@pytest.fixture
def make_project(tmp_path):
    numbers = count()
    return lambda settings=None: new_project(tmp_path / f"project{next(numbers)}", settings)


@pytest.fixture
def start():
    """Starts the command in the background, and ends what is still running afterwards."""
    processes = []

    def start(folder, *arguments):
        processes.append(Process(["clickloom", "-C", folder, *arguments]))
        # On a busy machine, a test that waits for its moment to kill then runs ahead of it.
        os.setpriority(os.PRIO_PROCESS, processes[-1].pid, os.nice(0) + 4)
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def market_file(tmp_path_factory):
    """12,000 simulated impressions with their clicks."""
    path = tmp_path_factory.mktemp("market") / "events.jsonl"
    write_events(Market(12_000, seed=7), path)
    return path


@pytest.fixture(scope="session")
def market_events(market_file):
    return read_events(market_file)
