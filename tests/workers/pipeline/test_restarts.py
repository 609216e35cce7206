"""What lookups give between a writer's death and its successor, and the memory that this takes."""

import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from clickloom_featurestore.features.online import OnlineReader
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.status import status
from tests.conftest import clickloom, wait_until, write_lines
from tests.infra.topics import kafka_settings, produce_lines
from tests.reference import Reference
from tests.verify import assert_counters_match


@pytest.fixture
def shared(tmp_path):
    """A folder in memory, where holes can be punched in files."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


@pytest.fixture
def killed(make_project, shared, broker, start, market_file, market_events):
    """A project whose worker was killed with every count in its table, and none in RocksDB."""
    topic = broker.create_topic(1)
    settings = kafka_settings(broker, topic, topic) | {"counters.shared_folder": str(shared)}
    project = make_project(settings)
    reference = Reference(market_events[:3000], project.settings)
    produce_lines(broker, ((topic, line) for line in market_file.read_bytes().splitlines()[:3000]))
    worker = start(project.folder, "worker")
    wait_until(lambda: project.manifest().newest_us == reference.newest_us)
    wait_until(lambda: has_counted(project, reference))
    worker.kill()
    worker.wait()
    return project, reference


def has_counted(project, reference):
    with suppress(AssertionError):
        assert_counters_match(project, reference, 30)
        return True


def test_another_projects_writer_leaves_a_dead_workers_table_alone(
    killed, make_project, shared, market_events, tmp_path, caplog
):
    project, reference = killed
    other = make_project({"counters.shared_folder": str(shared)})
    events = write_lines(tmp_path / "other.jsonl", market_events[:100])
    ingest(other, [events])
    assert_counters_match(project, reference)
    assert "has died" in caplog.text
    shutil.rmtree(project.state)
    ingest(other, [events])
    assert not any(shared.iterdir())


def test_with_its_table_gone_lookups_fail_until_a_writer_has_recovered(killed, shared):
    project, reference = killed
    for table in shared.iterdir():  # as a reboot does
        table.unlink()
    reader = OnlineReader(project)
    with pytest.raises(ClickloomError, match="behind the last commit"):
        reader.read({"ad_id": ["a1"]})
    assert "behind the last commit" in status(project)["checks"][0].message
    clickloom(project.folder, "worker", "--until-caught-up")
    reader.read({"ad_id": ["a1"]})
    assert_counters_match(project, reference)


def test_restart_frees_the_table_that_an_idle_reader_has_mapped(killed, shared, start):
    project, reference = killed
    reader = OnlineReader(project)
    before = reader.read({"ad_id": [reference.impressions[0]["ad_id"]]}).values
    with ExitStack() as files:
        old = [files.enter_context(table.open("rb")) for table in shared.glob("*.table")]
        assert all(os.fstat(file.fileno()).st_blocks for file in old) and len(old) == 2
        start(project.folder, "worker")
        wait_until(lambda: not any(os.fstat(file.fileno()).st_blocks for file in old))
        wait_until(lambda: status(project)["worker"].state == "running")
    after = reader.read({"ad_id": [reference.impressions[0]["ad_id"]]}).values
    np.testing.assert_allclose(after, before, rtol=1e-9)
