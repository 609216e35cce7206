import json
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from clickloom_featurestore.embedding.matrix import MatrixReader
from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.registry.live_model import LiveModel
from clickloom_featurestore.registry.registry import Registry
from clickloom_featurestore.storage.keys import hash_text
from clickloom_models.click.fit import ClickFitter
from clickloom_models.hashing import combine_each
from clickloom_models.metrics import log_loss
from clickloom_workers.maintenance.forget import forget
from clickloom_workers.pipeline.pipeline import open_pipeline
from clickloom_workers.simulator.traffic import START
from clickloom_workers.training import gate
from clickloom_workers.training.health import read_health
from clickloom_workers.training.job import train
from clickloom_workers.training.live import to_judge
from clickloom_workers.training.sample import plan_sample
from clickloom_workers.training.scoring import score_live
from tests.conftest import clickloom
from tests.workers.training.conftest import DAY_US, IS_CLICK, QUICK, START_US, copied, days, feed
from tests.workers.training.samples import draw_sample


def served_model(project):
    return LiveModel(project.models).current()


def judged_model(project):
    return to_judge(project, served_model(project))


def window(project):
    with open_history(project) as history:
        return draw_sample(history, plan_sample(history, read_labels(project), 0))


def test_more_data_publishes_and_the_same_data_keeps(whole, tmp_path):
    project = copied(whole, tmp_path / "p")
    first, second = train(project), train(project)
    assert (first.published, first.version, first.exit_code) == (True, 2, 0)
    assert first.auc > 0.65 and first.rows + first.held_out_rows == 24_000
    assert (second.outcome, second.version, second.exit_code) == ("kept", 2, 0)
    card = Registry(project.models).card(2)
    assert (card.data.rows, card.metrics["auc"]) == (24_000, first.auc)
    assert not len(window(project).since(card.data.last_us + 1))
    assert len(window(project).since(judged_model(project).unseen_us)) == first.held_out_rows
    assert [run.result for run in read_health(project).runs[-2:]] == [first, second]


@pytest.mark.parametrize("rows", [0, 300])
def test_too_little_data_exits_3_and_says_why(make_project, events, rows):
    project = make_project()
    if rows:
        feed(project, events.head(rows))
    finished = clickloom(project.folder, "train", "--json", check=False)
    result = json.loads(finished.stdout)
    assert (finished.returncode, result["published"], result["version"]) == (3, False, None)
    assert "Too little data" in result["reason"] and result["auc"] is None


def test_rows_with_open_windows_are_left_out_beside_a_writer(whole, tmp_path):
    project, watermark_us = copied(whole, tmp_path / "p"), START_US + 10 * DAY_US
    with project.writer_lock(), open_pipeline(project, 1000) as pipeline:
        pipeline.close_windows(watermark_us)
        pipeline.settle()
        result = train(project)
    closed = window(whole).rows.times_us < watermark_us - project.settings.join.window.us
    assert result.published and result.rows + result.held_out_rows == closed.sum() < 21_000


SPOILED = {
    "not probabilities": lambda model: replace(model, bias=np.nan),
    "not beat a constant": lambda model: replace(model, bias=model.bias + 2),
    "clicks in all": lambda model: replace(model, bias=model.bias + 0.5),
    "clicks lower down": lambda model: replace(
        model, examination=np.r_[1, 0.62 * model.examination[1:]]
    ),
}


@pytest.mark.parametrize("fault", SPOILED)
def test_spoiled_candidate_is_not_published(whole, tmp_path, monkeypatch, fault):
    project, fit = copied(whole, tmp_path / "p"), ClickFitter.fit
    monkeypatch.setattr(ClickFitter, "fit", lambda *given: SPOILED[fault](fit(*given)))
    result = train(project)
    assert fault in result.reason and not result.published
    assert Registry(project.models).versions() == [1]


@pytest.mark.parametrize("fault", ["not probabilities", "clicks in all"])
def test_spoiled_refit_gives_way_to_the_candidate(whole, tmp_path, monkeypatch, fault):
    project, refit = copied(whole, tmp_path / "p"), ClickFitter.refit
    monkeypatch.setattr(ClickFitter, "refit", lambda *given: SPOILED[fault](refit(*given)))
    result, served = train(project), served_model(project)
    held = window(project).since(served.unseen_us)
    assert result.published and len(held) == result.held_out_rows
    assert log_loss(held.clicked, served.model.predict(held.rows)) == pytest.approx(result.log_loss)


def test_candidate_stands_in_until_the_served_model_has_rows_of_its_own(early, whole):
    assert judged_model(early).unseen_us < served_model(early).unseen_us
    assert judged_model(whole).unseen_us == served_model(whole).unseen_us


def test_better_settings_are_published_with_no_new_rows(whole, tmp_path):
    project = copied(whole, tmp_path / "p", {"model.exclude": ["*_coec"]})
    assert train(project).version == 2
    assert train(copied(project, tmp_path / "q")).version == 3


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"damaged")])
def test_without_its_candidate_the_served_model_waits_for_new_rows(early, tmp_path, harm):
    project = copied(early, tmp_path / "p")
    harm(project.state / "training" / "candidate.npz")
    result = train(project)
    assert (result.outcome, result.version) == ("kept", 1) and "Too few clicks" in result.reason


def test_sound_candidate_that_is_worse_than_the_live_model_is_not_published(whole, tmp_path):
    project = copied(whole, tmp_path / "p")
    best = train(project)
    worse = train(copied(project, tmp_path / "q", {"model.exclude": ["*_*"]}))
    assert worse.log_loss > best.log_loss and worse.normalized_entropy < 1
    assert (worse.outcome, worse.version) == ("kept", 2) and "at least as good" in worse.reason


def test_rows_that_the_live_model_was_fitted_to_never_judge_it(whole, tmp_path, monkeypatch):
    project = copied(whole, tmp_path / "p")
    first = train(project)
    monkeypatch.setattr(gate, "_HELD_SHARE", 0.5)
    assert train(project).held_out_rows == first.held_out_rows


def test_damaged_live_model_is_replaced(early, tmp_path):
    project = copied(early, tmp_path / "p")
    (project.models / "1" / "model.npz").write_bytes(b"damaged")
    assert train(project).version == 2


def test_live_model_with_a_damaged_card_is_not_scored_and_must_be_beaten(whole, tmp_path):
    project = copied(whole, tmp_path / "p", {"model.exclude": ["*_*"]})
    (project.models / "1" / "card.json").write_bytes(b"damaged")
    result = train(project)
    assert (result.outcome, result.version) == ("kept", 1) and "at least as good" in result.reason
    assert not read_health(project).quality and served_model(project).unseen_us == 0
    assert train(copied(project, tmp_path / "q")).version == 2


def test_stray_timestamp_does_not_empty_the_window(whole, events, tmp_path):
    project = copied(whole, tmp_path / "p")
    stray = events.head(1).with_columns(
        pl.col("timestamp") + pl.duration(days=300), impression_id=pl.lit("stray")
    )
    feed(project, stray)
    result = train(project)
    assert result.published and result.rows + result.held_out_rows == 24_000


def holds(project, user):
    keys = combine_each(np.full(8, hash_text(user), np.uint64), np.arange(1, 9, dtype=np.uint64))
    return np.isin(keys, served_model(project).model.encoder.measures.history.keys).any()


def test_forgotten_person_leaves_the_live_model_at_the_next_run(early, events, tmp_path):
    project, user = copied(early, tmp_path / "p"), events.head(2000)["user_id"].drop_nulls()[-1]
    forget(project, [user])
    assert holds(project, user)
    unfit = train(copied(project, tmp_path / "q", {"train.min_clicks": 10**9}))
    assert unfit.exit_code == 3 and "may still hold" in unfit.reason
    first = train(project)
    assert first.published and "may still hold" not in first.reason and not holds(project, user)
    assert train(project).outcome == "kept"
    Registry(project.models).pin(1)
    assert "Model 1 is from before" in train(project).reason
    Registry(project.models).unpin()
    assert train(project).published and not holds(project, user)


def test_dead_click_stream_publishes_nothing_and_poisons_nothing(early, events, tmp_path):
    project, cut = copied(early, tmp_path / "p"), IS_CLICK & days(8, 9)
    feed(project, events.filter(days(3, 8)))
    assert train(project).version == 2
    feed(project, events.filter(days(8, 9), ~cut))
    result = train(project)
    assert (result.exit_code, result.version) == (3, 2) and "click stream" in result.reason
    assert MatrixReader(project.matrix).trained_until_us < START_US + 8.01 * DAY_US

    feed(project, events.filter(days(9, 99)))
    labels, result = read_labels(project), train(project)
    assert labels.outage is None and len(labels.unlabelled) == 1
    assert result.exit_code == 0 and 0.85 < result.calibration < 1.15
    assert MatrixReader(project.matrix).trained_until_us > START_US + 11.9 * DAY_US
    elapsed = (window(project).rows.times_us - START_US) / DAY_US
    assert not ((elapsed > 8.02) & (elapsed < 8.98)).any() and len(elapsed) > 21_000

    feed(project, events.filter(cut))
    assert read_labels(project).unlabelled == () and len(window(project)) == 24_000


def squeezed(events, seconds):
    """The twelve days in so many seconds, with each click 30 s after its impression."""
    elapsed_ms = (pl.col("timestamp") - START).dt.total_milliseconds() * seconds // (12 * 86_400)
    shown_at = pl.lit(START) + pl.duration(milliseconds=elapsed_ms.min().over("impression_id"))
    return events.with_columns(timestamp=shown_at + pl.duration(seconds=30 * IS_CLICK))


def test_busy_log_that_ends_before_its_last_clicks_is_no_dead_stream(make_project, events):
    project, events = make_project(QUICK), squeezed(events, 265)
    feed(project, events.filter(pl.col("timestamp") < START + timedelta(seconds=265)))
    assert read_labels(project).outage
    assert train(project).published
    assert window(project).rows.times_us[-1] < START_US + 235_000_000


@pytest.mark.parametrize(("minutes", "held_minutes"), [(20, 3), (100, 10), (1000, 30)])
def test_busy_stream_is_judged_on_ten_minutes_or_more_within_the_share(minutes, held_minutes):
    times_us = np.linspace(0, minutes * 60e6, 100_001).astype(np.int64)
    sample = SimpleNamespace(rows=SimpleNamespace(times_us=times_us), clicked=times_us >= 0)
    assert minutes - gate.held_out_from(sample) / 60e6 == pytest.approx(held_minutes, rel=0.01)


def test_live_model_is_scored_once_on_each_newly_closed_label(whole, tmp_path):
    project = copied(whole, tmp_path / "p")
    unseen = window(project).since(Registry(project.models).card(1).data.last_us + 1)
    predicted = Registry(project.models).load(1).predict(unseen.rows)
    quality = score_live(project)
    assert (quality.version, quality.impressions) == (1, len(unseen))
    assert quality.calibration == pytest.approx(predicted.sum() / unseen.clicked.sum())
    assert score_live(project) is None and read_health(project).quality == (quality,)


def test_drift_names_the_feature_that_moved(whole, events, tmp_path):
    project = copied(whole, tmp_path / "p")
    train(project)
    unrelated = events.filter(days(0, 3)).with_columns(
        pl.col("timestamp") + pl.duration(days=12),
        pl.col("impression_id", "request_id") + "b",
        title=pl.lit("zzz"),
        description=pl.lit("zzz"),
    )
    feed(project, unrelated)
    name, moved = next(iter(score_live(project).drift.items()))
    assert ("title" in name or "description" in name) and moved < -0.02


def test_health_and_labels_are_read_without_numpy(early):
    script = f"""
import sys
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.project import Project
from clickloom_workers.training.health import read_health
project = Project.open({str(early.folder)!r})
assert read_labels(project).closed_us and read_health(project).runs[0].result.published
assert "numpy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
