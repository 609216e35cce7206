import json
import time

import numpy as np
import polars as pl
import pytest

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.features.retrieval import retrieve
from clickloom_featurestore.features.selection import Selection
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.log.manifest import read_manifest
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import DEAD_LETTERS
from clickloom_featurestore.settings.families import AD_PART
from clickloom_featurestore.storage.key_filter import read_filter
from clickloom_featurestore.storage.rocks import DATABASE, open_read_only
from clickloom_featurestore.storage.signals import FILTER
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.dead_letters import write_dead_letters
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.maintenance.backup import backup, restore
from clickloom_workers.training.checkpoint import draw_window
from clickloom_workers.training.sample import plan_sample
from tests.conftest import read_events, wait_until, write_lines
from tests.reference import Reference, time_us
from tests.verify import assert_counters_match, logged_impressions
from tests.workers.maintenance.checks import assert_retained_history_matches
from tests.workers.maintenance.conftest import DAY_US, RETAINED, TIGHT, copy_of
from tests.workers.training.samples import draw_sample


def stored(folder):
    """How many keys the store has, and how many bits its filter."""
    bits = int(np.bitwise_count(read_filter(folder / FILTER)).sum())
    return sum(1 for _ in open_read_only(folder / DATABASE).keys()) - 1, bits  # noqa: SIM118


def test_old_rows_and_ids_go_while_counters_and_history_stay_exact(retained, whole, month):
    rows, manifest = logged_impressions(retained), retained.manifest()
    assert 8 < (manifest.newest_us - rows["time_us"].min()) / DAY_US < 13
    columns = ["seq", "id", "click_us"]
    assert rows[columns].equals(logged_impressions(whole).tail(len(rows))[columns])
    assert manifest.event_counts == whole.manifest().event_counts
    assert np.less(stored(retained.join_state), np.multiply(stored(whole.join_state), 0.5)).all()
    assert stored(retained.catalogue)[0] < stored(whole.catalogue)[0]
    gone = logged_impressions(whole).join(rows, on="ad_id", how="anti")["ad_id"].to_list()
    hashes = [
        OnlineReader(each).read({"ad_id": gone, "query": [""] * len(gone)}).hashes
        for each in (retained, whole)
    ]
    assert hashes[0][AD_PART].any() and np.array_equal(*hashes)
    assert len(list(retained.log.glob("base-*"))) == 1
    reference = Reference(month, retained.settings)
    assert_counters_match(retained, reference, 60)
    assert_retained_history_matches(retained, reference)


def test_moment_before_the_checkpoint_is_refused(retained):
    only, start_us = Selection.of(retained.settings, ["ad_stats"]), retained.manifest().start_us
    fields = pl.DataFrame({"ad_id": ["a1", "a1"]})
    with open_history(retained) as history:
        retrieve(history, only, fields, np.array([start_us, start_us + 1]))
        for times_us in ([start_us - 1, start_us + 1], [start_us - 2, start_us - 1]):
            with pytest.raises(ClickloomError, match="History starts at"):
                retrieve(history, only, fields, np.array(times_us))


def test_replayed_old_events_become_dead_letters_and_count_nothing(retained, month, tmp_path):
    project, before = (
        copy_of(retained, tmp_path / "copy", RETAINED),
        retained.manifest().event_counts,
    )
    added = ingest(project, [write_lines(tmp_path / "again.jsonl", month[1:])]).added
    assert (added.impressions, added.clicks) == (0, 0)
    assert added.rejected + added.duplicates == len(month) - 1 and added.rejected > 1000
    assert project.manifest().event_counts.impressions == before.impressions
    write_dead_letters(project, tmp_path / "letters.jsonl")
    letter = read_events(tmp_path / "letters.jsonl")[0]
    sent = next(event for event in month if event["impression_id"] == letter["impression_id"])
    assert time_us(letter["timestamp"]) == time_us(sent["timestamp"])
    assert (letter["query"], letter["position"]) == (sent["query"], sent["position"])


def test_faded_keys_are_swept_but_not_those_of_a_longer_half_life(
    make_project, whole, month, month_file
):
    families = {"counters.families.user.fields": ["user_id"]}
    families |= {"counters.families.user.half_life": "none", "counters.half_life": "6h"}
    families |= {"counters.families.ad.fields": ["ad_id"], "counters.families.ad.half_life": "9d"}
    ingest(project := make_project(RETAINED | families), [month_file])
    assert stored(project.counters)[0] < 0.7 * stored(whole.counters)[0]
    assert_retained_history_matches(project, Reference(month, project.settings), tolerance=2**-9)


def test_writer_killed_while_it_flushes_a_checkpoint_ends_like_an_undisturbed_one(
    retained, month, month_file, make_project, start, tmp_path
):
    project = make_project(RETAINED)
    writer = start(project.folder, "ingest", month_file)
    wait_until(lambda: any(project.log.glob("base-*/rocksdb")))
    writer.kill()
    writer.wait()
    assert read_manifest(project.log).start_us < retained.manifest().start_us
    ingest(project, [month_file])
    backup(project, tmp_path / "vault")
    restore(restored := make_project(RETAINED), tmp_path / "vault")
    assert restored.manifest().horizon == retained.manifest().horizon
    assert len(list(project.log.glob("base-*"))) == 1
    reference = Reference(month, project.settings)
    assert_counters_match(restored, reference, 60)
    assert_retained_history_matches(restored, reference)


def test_dead_letters_go_after_their_time_and_by_default_stay(make_project, tmp_path, monkeypatch):
    now_ns, kept = time.time_ns(), []
    for settings in ({"retention.dead_letters": "1d"}, {}):
        project = make_project(TIGHT | settings)
        for days in (2, 0):
            monkeypatch.setattr(time, "time_ns", lambda d=days: now_ns - d * DAY_US * 1000)
            good = {"type": "ad", "ad_id": "a", "title": str(days), "timestamp": 1772359000000}
            (tmp_path / "bad.jsonl").write_text(f"{json.dumps(good)}\n{{broken{days}\n")
            ingest(project, [tmp_path / "bad.jsonl"])
        with open_log(project.log) as log:
            kept.append(log.scan(DEAD_LETTERS).collect()["seq"].to_list())
    assert kept == [[1], [0, 1]]


def test_trainers_checkpoint_gives_the_same_rows_as_the_checkpoint_moves(
    make_project, month, tmp_path
):
    project = make_project(RETAINED | {"train.checkpoint_rows": 100})
    for stop in (3000, 3050, None):
        ingest(project, [write_lines(tmp_path / "events.jsonl", month[:stop])])
        with open_history(project) as history:
            plan = plan_sample(history, read_labels(project), 0)
            cached, plain = draw_window(history, plan, lambda *_: None), draw_sample(history, plan)
        assert len(plain) > 500 and plain.rows.times_us[0] >= project.manifest().start_us > 0
        np.testing.assert_allclose(cached.rows.values, plain.rows.values, rtol=1e-6)
