"""Publishing as other processes see it."""

import json
import random
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.registry.registry import Registry
from clickloom_workers.training import gate
from clickloom_workers.training.checkpoint import checkpoint_folder
from clickloom_workers.training.job import train
from tests.conftest import clickloom, wait_until
from tests.workers.training.conftest import copied, days, feed

PAGE = {"query": ["watch"] * 3, "ad_id": ["a1", "a2", "a3"], "user_id": ["u1"] * 3}


def models(project, *arguments):
    return json.loads(clickloom(project.folder, "models", *arguments, "--json").stdout)


def test_pinned_model_stays_live_and_outlasts_pruning(whole, tmp_path):
    project = copied(whole, tmp_path / "p", {"train.keep": 1})
    assert models(project, "pin") == {"version": 1, "pinned": True}
    results = [train(project), train(project)]
    assert [result.version for result in results] == [2, 3] and "pinned" in results[0].reason
    listed = models(project, "list")
    assert (listed["live"], [card["version"] for card in listed["models"]]) == (1, [1, 3])
    assert models(project, "unpin") == {"version": 1, "pinned": False}
    assert models(project, "rollback", 3)["version"] == 3
    assert models(project, "show")["metrics"]["auc"] == results[1].auc
    assert models(project, "rollback")["version"] == 1
    assert (
        "no model version 2" in clickloom(project.folder, "models", "show", 2, check=False).stderr
    )


def test_rollback_holds_until_a_candidate_has_learned_from_later_clicks(early, events, tmp_path):
    project = copied(early, tmp_path / "p")
    feed(project, events.filter(days(3, 8)))
    assert train(project).version == 2
    feed(project, events.filter(days(8, 8.3)))
    assert models(project, "rollback")["version"] == 1
    for more in (days(0, 0.1), days(8.3, 8.6)):  # nothing new, and then too little
        feed(project, events.filter(more))
        result = train(project)
        assert (result.outcome, result.version) == ("kept", 1) and "rolled back" in result.reason
    released = copied(project, tmp_path / "q")
    models(released, "unpin")
    feed(project, events.filter(days(8.6, 99)))
    for each in (released, project):
        assert train(each).version == Registry(each.models).live_version() == 3


def test_run_that_is_under_way_does_not_undo_a_rollback(early, events, tmp_path, monkeypatch):
    project, refit = copied(early, tmp_path / "p"), gate.refit
    feed(project, events.filter(days(3, 8)))
    assert train(project).version == 2
    feed(project, events.filter(days(8, 99)))
    monkeypatch.setattr(gate, "is_better", lambda *_: True)
    monkeypatch.setattr(gate, "refit", lambda *given: models(project, "rollback") and refit(*given))
    result = train(project)
    assert (result.version, Registry(project.models).live_version()) == (3, 1)
    assert "rolled back" in result.reason and train(project).outcome == "kept"


def test_killed_trainer_leaves_the_live_model_whole(whole, tmp_path, start):
    project = copied(whole, tmp_path / "p", {"train.checkpoint_rows": 1000})
    registry, rng = Registry(project.models), random.Random(0)
    rows = OnlineReader(project).read(PAGE).for_model()
    undisturbed = train(copied(whole, tmp_path / "q"))
    scratch = project.state / "scratch"
    moments = [
        (lambda: any(scratch.glob("*/draft/*.npz")), 0),
        (lambda: checkpoint_folder(project).exists(), rng.random() / 4),
        (lambda: (project.models / "2").exists(), 0),
        (lambda: any(project.models.glob(".index*")) or registry.live_version() > 1, 0),
    ]
    for has_come, delay_s in moments:
        trainer, deadline = start(project.folder, "train", "--every", "1h"), time.monotonic() + 120
        while not has_come():
            assert trainer.poll() is None and time.monotonic() < deadline
            time.sleep(0.0005)
        time.sleep(delay_s)
        trainer.kill()
        assert trainer.wait() == -9
        assert OnlineReader(project).model.current().version == registry.live_version()
        for version in registry.versions():
            assert (
                registry.card(version) and np.isfinite(registry.load(version).predict(rows)).all()
            )
    result = train(project)
    assert (result.version, registry.card(2).metrics["log_loss"]) == (2, undisturbed.log_loss)
    assert not any(scratch.iterdir())


LOOKUPS = """
import json, sys, feast
store, seen = feast.FeatureStore(sys.argv[1]), set()
features = ["prediction:click_probability", "prediction:model_version"]
while True:
    found = store.get_online_features(features, json.loads(sys.argv[2])).to_dict()
    response = json.dumps([found["model_version"], found["click_probability"]])
    if response not in seen:
        seen.add(response)
        print(response, flush=True)
"""


def test_100_publishes_and_rollbacks_never_fail_or_mix_a_feast_lookup(early, tmp_path):
    project = copied(early, tmp_path / "p")
    clickloom(project.folder, "init")
    registry, output = Registry(project.models), tmp_path / "responses"
    model, data = registry.load(1), registry.card(1).data
    rows = OnlineReader(project).read(PAGE).for_model()
    expected = {1: model.predict(rows)}
    page = json.dumps(
        [dict(zip(PAGE, row, strict=True)) for row in zip(*PAGE.values(), strict=True)]
    )

    def responses():
        assert reader.poll() is None
        return [json.loads(line) for line in output.read_text().split("\n")[:-1]]

    with output.open("w") as file:
        reader = subprocess.Popen(
            [sys.executable, "-c", LOOKUPS, project.folder, page], stdout=file
        )
    try:
        wait_until(responses)
        for number in range(2, 102):
            shifted = replace(model, bias=model.bias + number / 100)
            expected[number] = shifted.predict(rows)
            assert registry.publish(shifted, data=data, metrics={}, settings={}) == number
            time.sleep(0.02)
            registry.rollback()
            registry.rollback(number)
            registry.prune(3)
        wait_until(lambda: responses()[-1][0][0] == 101)
        seen = responses()
    finally:
        reader.kill()
        reader.wait()
    assert len(seen) > 5
    for versions, probabilities in seen:
        assert versions == [versions[0]] * 3
        assert probabilities == pytest.approx(expected[versions[0]], rel=1e-5)
