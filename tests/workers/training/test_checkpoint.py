import shutil

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from clickloom_featurestore.features.history import Replay, open_history
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.log.manifest import write_manifest
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.storage.checksums import checksum_of
from clickloom_workers.training.checkpoint import checkpoint_folder, draw_window
from clickloom_workers.training.sample import plan_sample
from tests.conftest import new_project
from tests.workers.training.conftest import IS_CLICK, QUICK, copied, days, feed
from tests.workers.training.samples import draw_sample

SETTINGS = {"train.checkpoint_rows": 1000, "train.memory": "8MiB", "train.window": "5d"}


@pytest.fixture
def replayed(monkeypatch):
    """Checks the checkpoint's sample against a full replay's, and counts what it replayed."""
    advance, counts = Replay.advance, []

    def counting(self, span, *arguments):
        counts.append(len(span.impressions))
        return advance(self, span, *arguments)

    monkeypatch.setattr(Replay, "advance", counting)

    def replayed(project):
        with open_history(project) as history:
            plan = plan_sample(history, read_labels(project), project.settings.train.window.us)
            expected = draw_sample(history, plan)
            counts.clear()
            sample = draw_window(history, plan, lambda done, total: None)
        assert len(sample) > 1000
        np.testing.assert_equal(sample.arrays(), expected.arrays())
        return sum(counts)

    return replayed


@pytest.fixture
def project(early, tmp_path, replayed):
    project = copied(early, tmp_path / "p", SETTINGS)
    assert replayed(project) == project.manifest().event_counts.impressions
    return project


def test_each_run_replays_only_what_is_new_and_old_rows_are_dropped(project, events, replayed):
    for day in range(3, 12, 2):
        added = feed(project, events.filter(days(day, day + 2)))
        assert added.impressions <= replayed(project) < added.impressions + 300
    assert replayed(project) < 300
    assert len(list(checkpoint_folder(project).glob("*.npz"))) <= 4


def test_clicks_that_straddle_the_checkpoint_count_after_it(make_project, events, replayed):
    project = make_project(QUICK | SETTINGS | {"join.window": "2d"})
    delay = pl.when(IS_CLICK).then(pl.duration(hours=20)).otherwise(pl.duration(hours=0))
    feed(project, events.filter(days(0, 2)).with_columns(pl.col("timestamp") + delay))
    replayed(project)
    feed(project, events.filter(days(2, 3)).with_columns(pl.col("timestamp") + delay))
    assert replayed(project) < 3000


def test_merging_the_logs_files_keeps_the_checkpoint(project, events, replayed):
    for part in events.filter(days(3, 3.5)).iter_slices(40):
        feed(project, part)
    assert any(segment.merges for segment in project.manifest().table(IMPRESSIONS).segments)
    assert replayed(project) < 1500


def late_impression(project, events):
    feed(project, events.head(1).with_columns(impression_id=pl.lit("x"), request_id=pl.lit("x")))


def late_click(project, events):
    clicked = events.filter(IS_CLICK)["impression_id"].implode()
    unclicked = events.filter(~pl.col("impression_id").is_in(clicked)).head(1)
    click = unclicked.select("impression_id", "timestamp", type=pl.lit("click"))
    assert feed(project, click).clicks == 1


def rewritten_log(project, events):
    manifest = project.manifest()
    table = manifest.table(IMPRESSIONS)
    first, *others = table.segments
    rows = pl.read_parquet(project.log / first.file).with_columns(user_id=pl.lit("one"))
    rows.write_parquet(path := project.log / "rewritten.parquet")
    size = path.stat().st_size
    rewritten = replace(first, file=path.name, size=size, checksum=checksum_of(path, size))
    table = replace(table, segments=(rewritten, *others))
    write_manifest(project.log, replace(manifest, tables=manifest.tables | {IMPRESSIONS: table}))


def changed(settings):
    return lambda project, events: new_project(project.folder, QUICK | SETTINGS | settings)


def damaged(pattern):
    def damage(project, events):
        path = next(checkpoint_folder(project).rglob(pattern))
        path.write_bytes(path.read_bytes()[:-100])

    return damage


@pytest.mark.parametrize(
    "change",
    [
        late_impression,
        late_click,
        rewritten_log,
        pytest.param(changed({"counters.prior_clicks": 3}), id="prior"),
        pytest.param(changed({"train.window": "none"}), id="window"),
        pytest.param(damaged("*.npz"), id="rows"),
        pytest.param(damaged("*.sst"), id="cells"),
        pytest.param(damaged("checkpoint.json"), id="index"),
        pytest.param(lambda p, _: shutil.rmtree(checkpoint_folder(p) / "cells/rocksdb"), id="gone"),
    ],
)
def test_change_behind_the_checkpoint_replays_all_once(project, events, replayed, change):
    project = change(project, events) or project
    assert replayed(project) >= project.manifest().event_counts.impressions
    assert replayed(project) < 300


def test_more_memory_than_the_kept_rows_allow_replays_all(whole, tmp_path, replayed):
    replayed(copied(whole, tmp_path / "p", SETTINGS | {"train.memory": "4MiB"}))
    assert replayed(new_project(tmp_path / "p", QUICK | SETTINGS | {"train.memory": "6MiB"})) < 300
    larger = new_project(tmp_path / "p", QUICK | SETTINGS | {"train.memory": "1GiB"})
    assert replayed(larger) == 24_000
