"""Real processes, killed at seeded random moments."""

import os
import random
import shutil
import signal
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from clickloom_featurestore.log.manifest import read_manifest
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.maintenance.verify import verify
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from tests.conftest import clickloom, new_project, read_events, wait_until
from tests.infra.topics import kafka_settings, produce_lines
from tests.reference import Reference
from tests.verify import assert_counters_match, assert_log_matches

# Small tables, so that kills also land in flushes and evictions.
TIGHT = {"counters.memory": "1MiB", "join.memory": "8MiB"}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """A log with repeats and bad records, its reference, and the event counts of one clean run."""
    folder = tmp_path_factory.mktemp("crashes")
    path = folder / "events.jsonl"
    write_events(Market(15_000, seed=5), path, layout="requests")
    project = new_project(folder / "project", TIGHT)
    reference, lines = (
        Reference(read_events(path), project.settings),
        path.read_bytes().splitlines(),
    )
    noise = [b"{broken", b'{"type": "scroll"}', *lines[2000:2200]]
    path.write_bytes(b"\n".join(lines[:4000] + noise + lines[4000:]) + b"\n")
    ingest(project, [path])
    event_counts = project.manifest().event_counts
    assert event_counts.duplicates and event_counts.rejected and event_counts.ignored
    return path, reference, event_counts


def counted(project):
    return read_manifest(project.log).event_counts.impressions


def kill_soon_after_a_commit(process, project, before, chance):
    wait_until(lambda: counted(project) > before)
    time.sleep(chance.random() * 0.1)
    assert process.poll() is None
    process.kill()
    process.wait()


def test_ingest_killed_again_and_again_ends_like_an_undisturbed_run(
    undisturbed, make_project, start
):
    path, reference, event_counts = undisturbed
    project, chance, kills = make_project(TIGHT), random.Random(1), 0
    while kills < 5 and (before := counted(project)) < event_counts.impressions * 0.6:
        kill_soon_after_a_commit(start(project.folder, "ingest", path), project, before, chance)
        kills += counted(project) < event_counts.impressions
    assert kills >= 2
    clickloom(project.folder, "ingest", path)
    assert project.manifest().event_counts == event_counts
    assert_log_matches(project, reference)
    assert_counters_match(project, reference)


def test_worker_killed_again_and_again_ends_like_an_undisturbed_run(
    undisturbed, make_project, start, broker
):
    path, reference, event_counts = undisturbed
    topic = broker.create_topic(3)
    project, chance = make_project(TIGHT | kafka_settings(broker, topic, topic)), random.Random(2)
    lines = path.read_bytes().splitlines()
    size = len(lines) // 5 + 1
    for first in range(0, len(lines), size):
        before, worker = counted(project), start(project.folder, "worker")
        produce_lines(broker, ((topic, line) for line in lines[first : first + size]))
        kill_soon_after_a_commit(worker, project, before, chance)
    clickloom(project.folder, "worker", "--until-caught-up")
    assert project.manifest().event_counts == event_counts
    assert_log_matches(project, reference)
    assert_counters_match(project, reference)


def flushing_child(process):
    """The id of the child process that is writing a flush, if there is one."""
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            if any("counters/flush-" in word for word in child.cmdline()):
                return child.pid
    return None


def test_kills_while_a_child_process_writes_a_flush_lose_nothing(make_project, start, tmp_path):
    """Only a flush of over 2**18 keys is left to a child, so this needs a table of over 32 MiB."""
    write_events(Market(100_000, seed=5), path := tmp_path / "events.jsonl")
    project = make_project({"counters.memory": "33MiB"})
    for victims in ("child", "writer", "both"):
        process = start(project.folder, "ingest", path)
        child = wait_until(partial(flushing_child, process), every_s=0.005)
        if victims != "child":
            process.kill()
        if victims != "writer":  # else it lives on, and finishes a file that nobody takes
            os.kill(child, signal.SIGKILL)
        assert process.wait() != 0
        assert counted(project) and not any(project.counters.glob("rocksdb/*.sst"))
    clickloom(project.folder, "ingest", path)
    assert counted(project) == 100_000 and not verify(project)
    assert_counters_match(project, Reference(read_events(path), project.settings))


def test_file_ingested_twice_counts_once(make_project, market_file, tmp_path):
    project = make_project()
    first = ingest(project, [market_file])
    again = ingest(project, [shutil.copy(market_file, tmp_path / "renamed.jsonl")])
    assert len(again.skipped_files) == 1
    assert project.manifest().event_counts == first.added


def test_second_writer_is_refused(make_project, market_file):
    project = make_project()
    with project.writer_lock():
        result = clickloom(project.folder, "ingest", market_file, check=False)
    assert result.returncode == 1
    assert "Another writer" in result.stderr
    assert counted(project) == 0
