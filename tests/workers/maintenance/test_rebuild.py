import numpy as np
import pytest

from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.features.selection import Selection
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.registry.registry import Registry
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.maintenance.rebuild import rebuild
from clickloom_workers.training.job import train
from tests.conftest import new_project, wait_until, write_lines
from tests.reference import Reference, time_us
from tests.traffic import spread
from tests.verify import assert_counters_match, assert_log_matches, logged_impressions
from tests.workers.maintenance.checks import assert_retained_history_matches
from tests.workers.maintenance.conftest import RETAINED, TIGHT, copy_of

RESHAPED = {
    "counters.half_life": "9d",
    "counters.positions": [1, 3],
    "counters.families.gender_ad": ["gender", "ad_id"],
    "attributes": ["tier", "occupation", "gender", "age", "interests", "marital_status"],
    "embedding.dimension": 16,
}
KEYS = {"query": [""], "ad_id": [""]}


def test_killed_rebuild_leaves_the_old_state_and_a_whole_one_carries_on(
    make_project, month, start, tmp_path
):
    old = make_project(TIGHT)
    ingest(old, [write_lines(tmp_path / "a.jsonl", month[:3000])])
    before, reader = logged_impressions(old), OnlineReader(old)
    user = {"user_id": [before["user_id"].drop_nulls()[0]]}
    served = reader.read(user | KEYS)
    project = new_project(old.folder, TIGHT | RESHAPED)
    with pytest.raises(ClickloomError, match="clickloom rebuild"):
        project.manifest()
    process = start(project.folder, "rebuild")
    wait_until(lambda: any(project.state.glob("scratch/*/state/matrix/live.matrix")))
    process.kill()
    process.wait()
    assert old.manifest() and logged_impressions(old).equals(before)
    assert rebuild(project).relearned_embedding
    with pytest.raises(ClickloomError, match="restart the process"):
        reader.read(user | KEYS)
    rebuilt = OnlineReader(project).read(user | KEYS)
    profiles = [dict(zip(f.fields, f.hashes[:, 0], strict=True)) for f in (served, rebuilt)]
    assert profiles[0]["gender"] and profiles[0] | {"tier": 0} == profiles[1]
    assert logged_impressions(project)["seq", "id"].equals(before["seq", "id"])
    ingest(project, [write_lines(tmp_path / "b.jsonl", month[2500:])])
    reference = Reference(month, project.settings)
    assert_log_matches(project, reference)
    assert_counters_match(project, reference, 60)


def test_relogged_similarities_do_not_depend_on_later_clicks(whole, month, make_project, tmp_path):
    cut_us = time_us(month[2500]["timestamp"])
    # Every other later click goes: without any, the stream would count as dead.
    fewer = [
        event
        for at, event in enumerate(month)
        if event["type"] != "click" or time_us(event["timestamp"]) < cut_us or at % 2
    ]
    ingest(other := make_project(TIGHT), [write_lines(tmp_path / "fewer.jsonl", fewer)])
    found = []
    for project in (copy_of(whole, tmp_path / "copy", TIGHT), other):
        rebuild(project, embedding=True)
        found.append(logged_impressions(project))
    early = (found[0]["time_us"] <= cut_us).to_numpy()
    first, second = (rows[list(SIMILARITY_FEATURES)].to_numpy() for rows in found)
    assert np.isfinite(first[early]).mean() > 0.3
    np.testing.assert_array_equal(first[early], second[early])
    assert not np.array_equal(first[~early], second[~early], equal_nan=True)


def test_checkpoint_is_kept_for_a_new_family_and_lost_only_when_allowed(retained, month, tmp_path):
    project = copy_of(retained, tmp_path, RETAINED | {"counters.families.geo": ["geo"]})
    assert rebuild(project).changed == ["counters.families"]
    reference = Reference(month, retained.settings)
    assert_counters_match(project, reference, 60)
    assert_retained_history_matches(project, reference)
    project = new_project(tmp_path, RETAINED | {"counters.half_life": "9d", "attributes": ["age"]})
    with pytest.raises(ClickloomError, match=r"logged values of gender.*retention\.log"):
        rebuild(project)
    rebuild(project, allow_loss=True)
    kept = set(logged_impressions(project)["impression_id"])
    reference = Reference([e for e in month if e["impression_id"] in kept], project.settings)
    assert_retained_history_matches(project, reference)


def test_model_of_other_features_is_withdrawn(make_project, market_file):
    ingest(project := make_project(), [market_file])
    assert train(project).version == 1
    project = new_project(project.folder, {"counters.half_life": "9d"})
    assert "passed the gate" in rebuild(project).model
    assert Registry(project.models).fallbacks() == [2]


def test_running_reader_does_not_go_on_with_a_model_that_nothing_replaced(
    make_project, market_file
):
    ingest(project := make_project({"model.trees": 0}), [market_file])
    assert train(project).published
    reader, keys = OnlineReader(project), KEYS | {"user_id": ["u"]}
    only = Selection.of(project.settings, ["prediction"])

    def predicted():
        return reader.read(keys, only=only).column("click_probability")[0]

    assert 0 < predicted() < 1
    project = new_project(project.folder, {"train.min_clicks": 10**9})
    assert "Too little data" in rebuild(project, embedding=True).model
    wait_until(lambda: np.isnan(predicted()))


def clicked_days(folder):
    """Three files, in which every tenth impression is clicked."""
    for day in range(3):
        rows = spread(f"{day}-", 24 * day, 24 * day + 24, 5000)
        clicks = [each | {"type": "click"} for each in rows[::10]]
        yield write_lines(folder / f"{day}.jsonl", rows + clicks)


def test_outage_of_rows_that_prove_to_be_outliers_ends(make_project, tmp_path):
    wrong = write_lines(tmp_path / "wrong.jsonl", spread("x", 4800, 4801, 300))
    ingest(project := make_project(), [*clicked_days(tmp_path), wrong])
    assert read_labels(project).outage
    rebuild(project := new_project(project.folder, {"input.max_outliers": 1000}))
    labels = read_labels(project)
    assert (labels.closed_us, labels.unlabelled) == (project.manifest().newest_us + 1, ())


def test_rows_whose_clicks_were_lost_become_unlabelled(make_project, tmp_path):
    project, files = make_project(), []
    for path in clicked_days(tmp_path):
        ingest(project, [path])
        files.append(set(project.log.glob("clicks-*")))
    for path in files[1] - files[0]:
        path.unlink()
    rebuild(project, allow_loss=True)
    (outage,) = read_labels(project).unlabelled
    assert outage.impressions == pytest.approx(5000, rel=0.02)
