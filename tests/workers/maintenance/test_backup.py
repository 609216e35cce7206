import json

import pytest

from clickloom_featurestore.log.manifest import read_manifest
from clickloom_featurestore.storage.atomic_files import encode_record
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.maintenance.backup import NoBackupError, backup, restore
from clickloom_workers.maintenance.backup_store import FILES, INDEX, BackupStore
from tests.conftest import new_project, wait_until, write_lines
from tests.reference import Reference
from tests.snapshots import snapshot_times_us
from tests.verify import assert_counters_match, assert_log_matches

TIGHT = {"counters.memory": "1MiB", "join.memory": "1MiB"}  # many commits, flushes and evictions


@pytest.fixture(scope="module")
def source(tmp_path_factory, market_events):
    folder = tmp_path_factory.mktemp("source")
    project = new_project(folder, {'kafka.client."sasl.password"': "hunter2"})
    ingest(project, [write_lines(folder / "events.jsonl", market_events[:2000])])
    return project


def test_backups_of_a_running_writer_each_carry_on_exactly(
    make_project, month_file, month, start, tmp_path
):
    project, targets, saved = make_project(TIGHT), [], []
    writer = start(project.folder, "ingest", month_file)
    for impressions in (500, 1500):
        wait_until(lambda: read_manifest(project.log).event_counts.impressions > impressions)  # noqa: B023
        targets.append((tmp_path / str(impressions)).as_uri())
        saved.append(backup(project, targets[-1]).impressions)
    assert writer.wait() == 0 and 500 < saved[0] < 4000
    reference = Reference(month, project.settings)
    for target in targets:
        restored = make_project()
        restore(restored, target)
        ingest(restored, [month_file])
        assert restored.manifest().event_counts == project.manifest().event_counts
        assert_log_matches(restored, reference)
        assert_counters_match(restored, reference, 60)


def test_restored_project_serves_at_once_and_no_setting_is_copied(
    source, make_project, market_events, tmp_path
):
    backup(source, tmp_path / "vault")
    restore(restored := make_project(), tmp_path / "vault")
    assert restored.manifest() == source.manifest()
    assert_counters_match(restored, Reference(market_events[:2000], source.settings), 60)
    times = [snapshot_times_us(each.matrix) for each in (source, restored)]
    assert times[0] == times[1] != []
    assert not any(b"hunter2" in f.read_bytes() for f in (tmp_path / "vault" / FILES).iterdir())


def test_repeated_backup_sends_only_what_is_new_and_a_failed_one_harms_nothing(
    make_project, market_events, tmp_path, monkeypatch
):
    project, target = make_project(), tmp_path / "vault"
    ingest(project, [write_lines(tmp_path / "a.jsonl", market_events[:1000])])
    first = backup(project, target)
    assert backup(project, target).copied_bytes == 0
    ingest(project, [write_lines(tmp_path / "b.jsonl", market_events[1000:2000])])
    with monkeypatch.context() as patch:
        patch.setattr(BackupStore, "commit", lambda *_: (_ for _ in ()).throw(OSError("No space")))
        for place in (target, tmp_path / "unfinished"):
            with pytest.raises(ClickloomError, match="No space"):
                backup(project, place)
    with pytest.raises(NoBackupError):
        restore(make_project(), tmp_path / "unfinished")
    assert restore(make_project(), target).impressions == first.impressions
    last = backup(project, target)
    assert 0 < last.copied_bytes < last.bytes
    listed = {entry[3] for entry in json.loads((target / INDEX).read_text())["files"]}
    assert {path.name for path in (target / FILES).iterdir()} == listed


def test_restore_refuses_state_other_settings_damage_and_a_newer_format(
    source, make_project, tmp_path
):
    backup(source, target := tmp_path / "vault")
    index, empty = (target / INDEX).read_text(), make_project()
    with pytest.raises(ClickloomError, match="holds state already"):
        restore(source, target)
    with pytest.raises(ClickloomError, match=r"other values of counters\.positions"):
        restore(make_project({"counters.positions": [1, 2]}), target)
    for old, new, message in (
        ('"format":1', '"format":9', "Upgrade"),
        ('"log/', '"../', "damaged"),
    ):
        (target / INDEX).write_bytes(encode_record(json.loads(index.replace(old, new))))
        with pytest.raises(ClickloomError, match=message):
            restore(empty, target)
    (target / INDEX).write_text(index)
    largest = max((target / FILES).iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    with pytest.raises(ClickloomError, match="missing or changed"):
        restore(empty, target)
    assert not empty.manifest().tables


def test_emptier_project_cannot_replace_a_backup(source, make_project, market_events, tmp_path):
    backup(source, target := tmp_path / "vault")
    with pytest.raises(ClickloomError, match="no events"):
        backup(project := make_project(), target)
    ingest(project, [write_lines(tmp_path / "few.jsonl", market_events[:500])])
    with pytest.raises(ClickloomError, match="this project only"):
        backup(project, target)


def test_larger_project_cannot_replace_anothers_backup(
    source, make_project, market_events, tmp_path
):
    backup(source, target := tmp_path / "vault")
    ingest(other := make_project(), [write_lines(tmp_path / "other.jsonl", market_events[9000:])])
    with pytest.raises(ClickloomError, match="another project's events"):
        backup(other, target)
    assert restore(make_project(), target).impressions == source.manifest().event_counts.impressions
