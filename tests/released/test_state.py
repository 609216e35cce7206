"""State that a released version wrote. Every later version must open it, whole.

Never write an archive again: add one beside it with each release. Each holds a project, the
simulated events that it was built from, and the answers that it gave when it was written.
"""

import json
import random
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from clickloom_featurestore.embedding.matrix import MatrixReader
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.log.writer import LogWriter
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.damage import DamageError
from clickloom_workers.events.messages import MessageDecoder
from clickloom_workers.jobs.export import export
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.lookup import lookup
from clickloom_workers.jobs.migrate import migrate_project
from clickloom_workers.maintenance.backup import backup, restore
from clickloom_workers.maintenance.rebuild import rebuild
from clickloom_workers.maintenance.verify import verify
from clickloom_workers.pipeline.pipeline import open_pipeline
from tests.conftest import read_events, write_lines
from tests.harm import harm
from tests.processes import run
from tests.reference import Reference
from tests.verify import (
    assert_counters_match,
    assert_history_matches,
    assert_log_matches,
    logged_impressions,
)


def unpacked(name, folder):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return Project.open(folder)


@pytest.fixture(params=["format-1", "format-1-by-0.2.0"])
def project(request, tmp_path):
    return unpacked(request.param, tmp_path)


def test_matrix_and_model_give_the_answers_that_they_gave(project):
    answers = json.loads((project.folder / "answers.json").read_text())
    found = lookup(project, answers["asked"])
    assert found.model_version == 1
    assert found.click_probability == pytest.approx(answers["click_probability"], rel=1e-4)
    assert found.features["cosine_title"] == pytest.approx(answers["cosine_title"], rel=1e-4)
    nearest = MatrixReader(project.matrix).neighbors(answers["asked"]["query"], 5)
    assert [word for word, _ in nearest] == answers["neighbors"]


def test_counters_and_log_are_whole_and_take_more_events(project):
    events = read_events(project.folder / "events.jsonl")
    assert ingest(project, [project.folder / "events.jsonl"]).skipped_files
    more = [events[0] | {"impression_id": "new", "request_id": "new"}, *events[:10]]
    added = ingest(project, [write_lines(project.folder / "more.jsonl", more)]).added
    assert (added.impressions, added.duplicates) == (1, 10)
    reference = Reference(events + more, project.settings)
    assert_log_matches(project, reference)
    assert_counters_match(project, reference)
    assert_history_matches(project, reference, every=101)


def test_its_log_files_merge_with_new_ones(project):
    def new(number):
        return events[0] | {"impression_id": f"new{number}", "request_id": f"new{number}"}

    events, old = read_events(project.folder / "events.jsonl"), set(project.log.glob("impr*"))
    decoder = MessageDecoder(project.settings)
    migrate_project(project)
    with project.writer_lock(), open_pipeline(project) as pipeline:
        for number in range(60):
            events.append(new(number))
            pipeline.process(decoder.decode([json.dumps(events[-1]).encode()], str, None))
    assert old and not any(path.exists() for path in old)
    assert_log_matches(project, Reference(events, project.settings))


@pytest.mark.parametrize(
    "command",
    ["ingest events.jsonl", "worker", "train", "rebuild", "forget --user-id u1", "export -o rows"],
)
def test_state_of_a_newer_format_is_refused_untouched(project, command):
    def contents():
        files = filter(Path.is_file, project.state.rglob("*"))
        return {path: data for path in files if (data := path.read_bytes())}  # locks are empty

    path = project.log / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 1000}))
    before = contents()
    finished = run(["clickloom", *command.split()], cwd=project.folder)
    assert finished.returncode == 1 and "has format 1000" in finished.stderr
    assert contents() == before


def test_migration_keeps_every_answer_and_gives_each_file_a_checksum(project, tmp_path):
    asked = json.loads((project.folder / "answers.json").read_text())["asked"]
    before, rows = lookup(project, asked), logged_impressions(project)
    assert not verify(project)
    migrated = run(["clickloom", "migrate", "--json"], cwd=project.folder)
    assert json.loads(migrated.stdout) == {"from_format": 1, "format": 2}
    assert lookup(project, asked) == before and logged_impressions(project).equals(rows)
    assert not verify(project)
    paths = max(project.log.glob("impressions-*")), max(project.matrix.glob("*.snapshot"))
    for path in paths:
        harm(path, "one bit", random.Random(0))
    assert [fault.path for fault in verify(project)] == list(paths)


def test_migration_that_fails_before_its_commit_leaves_format_1(project, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LogWriter, "commit", fail)
        migrate_project(project)
    reference = Reference(read_events(project.folder / "events.jsonl"), project.settings)
    assert_counters_match(project, reference)
    assert migrate_project(project) == (1, 2)
    assert_log_matches(project, reference)
    assert_counters_match(project, reference)


def test_its_backup_restores(project, tmp_path_factory):
    backup(project, target := tmp_path_factory.mktemp("vault"))
    assert project.manifest().format == 1
    shutil.rmtree(project.state)
    restore(project, target)
    events = read_events(project.folder / "events.jsonl")
    assert_counters_match(project, Reference(events, project.settings))


@pytest.mark.parametrize("mend", [migrate_project, rebuild])
def test_state_that_an_outlier_spoiled_is_mended(mend, tmp_path):
    """0.2.0 read half of the events, two impressions stamped months later, and the other half."""
    project = unpacked("format-1-spoiled", tmp_path)
    *events, _, _ = read_events(tmp_path / "events.jsonl")
    assert lookup(project, {"ad_id": events[-1]["ad_id"]}).features["ad_impressions"] < 0.01
    stale = {
        "start_us": 0,
        "stop_us": 1 << 61,
        "impressions": 2,
        "clicks": 0,
        "expected_clicks": 30,
    }
    labels = json.loads((path := project.state / "labels.json").read_text())
    path.write_text(json.dumps(labels | {"unlabelled": [stale]}))
    assert read_labels(project).outage
    mend(project)
    assert not read_labels(project).outage
    assert_counters_match(project, reference := Reference(events, project.settings))
    assert MatrixReader(project.matrix).trained_until_us <= reference.newest_us
    if mend is rebuild:
        assert logged_impressions(project).tail(100)["cosine_title"].count() > 50


def test_its_orphan_clicks_outlast_a_rebuild_of_the_join_state(tmp_path):
    project = unpacked("format-1-spoiled", tmp_path)
    migrate_project(project)
    shutil.rmtree(project.join_state)
    rebuild(project)
    assert ingest(project, [tmp_path / "awaited.jsonl"]).added.clicks == 1


def test_its_truncated_snapshot_is_named_and_mended(project):
    path = max(project.matrix.glob("*.snapshot"))
    path.write_bytes(path.read_bytes()[:4480])
    assert [fault.path for fault in verify(project)] == [path]
    rebuild(project)
    assert not verify(project) and len(MatrixReader(project.matrix).current())


@pytest.mark.parametrize("column", ["impression_id", "query"])
def test_its_log_file_with_a_zeroed_page_is_named_and_never_passed_on(project, column, tmp_path):
    path = max(project.log.glob("impressions-*"))
    metadata = pq.read_metadata(path)
    chunk = metadata.row_group(0).column(metadata.schema.names.index(column))
    with path.open("r+b") as file:
        file.seek(chunk.data_page_offset)
        file.write(bytes(64))
    assert [fault.path for fault in verify(project)] == [path]
    for command in (
        lambda: backup(project, tmp_path / "backup"),
        lambda: migrate_project(project),
        lambda: export(project, tmp_path / "rows.parquet"),
    ):
        with pytest.raises(DamageError, match=path.name):
            command()
    rebuild(project, allow_loss=True)
    ingest(project, [events := project.folder / "events.jsonl"])
    assert_counters_match(project, Reference(read_events(events), project.settings))
