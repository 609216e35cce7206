import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from sklearn.metrics import log_loss, roc_auc_score

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.labels import read_labels
from clickloom_models.errors import ClickloomError
from clickloom_workers.cli.main import app
from clickloom_workers.evaluation.comparison import gain, quality
from clickloom_workers.evaluation.groups import feature_group_gains
from clickloom_workers.evaluation.job import evaluate
from clickloom_workers.evaluation.split import Split
from clickloom_workers.jobs.ingest import ingest
from tests.conftest import new_project

ROWS = 16_000
QUICK = {"embedding.dimension": 8, "model.trees": 0, "model.segments": 0}


def ingested(folder, rows=ROWS, settings=None):
    """Clicks follow a match of meaning alone: no word is shared, and no query or ad comes back."""
    random = np.random.default_rng(0)
    wanted, offered = random.integers(0, 2, (2, rows))
    table = pl.DataFrame(
        {
            "timestamp": 1_772_000_000 + np.arange(rows) * 60,
            "position": 1 + np.arange(rows) % 4 // 3,
            "ad_id": np.arange(rows),
            "query": [f"{('timepiece', 'footwear')[w]} q{n}" for n, w in enumerate(wanted)],
            "title": np.take(["watch", "sandal"], offered),
            "clicked": random.random(rows) < np.where(wanted == offered, 0.5, 0.1),
        }
    )
    project = new_project(folder, QUICK | (settings or {}))
    table.write_parquet(folder / "log.parquet")
    ingest(project, [folder / "log.parquet"])
    return project


def holdout_of(project):
    with open_history(project) as history:
        split = Split.of(history, read_labels(project))
        return pl.concat(split.first_half()), split.draw({})[0]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return ingested(tmp_path_factory.mktemp("meaning"))


def test_the_log_is_split_two_to_one_to_one_by_time(project):
    first, holdout = holdout_of(project)
    assert (len(first), len(holdout.train), len(holdout.test)) == (8000, 4000, 3000)
    assert first["time_us"].max() < holdout.train.rows.times_us[0]
    assert holdout.train.rows.times_us[-1] < holdout.test.rows.times_us[0]
    assert (holdout.test.rows.positions == 1).all()


def test_a_log_beyond_the_memory_is_sampled_with_weights(tmp_path):
    settings = {"train.memory": "4MiB", "train.positions": "all"}
    _, holdout = holdout_of(ingested(tmp_path, settings=settings))
    assert len(holdout.test) < 1500
    assert holdout.test.weights.sum() == pytest.approx(4000, rel=0.15)


def test_measures_and_the_reduction_match_scikit_learn(project):
    random, test = np.random.default_rng(1), holdout_of(project)[1].test
    test = replace(test, weights=random.uniform(1, 3, len(test)))
    worse, better = (random.uniform(0.1, 0.6, len(test)) + k * test.clicked for k in (0.05, 0.2))
    losses = [
        1 - roc_auc_score(test.clicked, p, sample_weight=test.weights) for p in (worse, better)
    ]
    found = gain(test, better, worse)
    assert found.auc_loss_reduction_percent.estimate == pytest.approx(
        100 - 100 * losses[1] / losses[0]
    )
    assert found.log_loss_reduction.low > 0
    assert quality(test, better).log_loss == pytest.approx(
        log_loss(test.clicked, better, sample_weight=test.weights)
    )


def test_the_command_credits_the_joint_methods_with_a_match_of_meaning(project):
    arguments = ["-C", str(project.folder), "evaluate", "--no-groups", "--search-negative-weight"]
    found = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    scores = {score["model"]: score for score in found["scores"]}
    assert list(scores) == ["baseline", "skipgram", "cbow", "jiwv", "jmv", "logged"]
    assert scores["baseline"]["quality"]["auc"] == pytest.approx(0.5, abs=0.04)
    for method in ("jiwv", "jmv", "logged"):
        assert scores[method]["gain"]["auc_loss_reduction_percent"]["low"] > 30
    assert [part["history"] for part in found["slices"]] == ["none"]
    best = max(found["negative_weight_search"], key=lambda trial: trial["auc"])
    assert (found["negative_weight"], best["auc"] > 0.7) == (best["negative_weight"], True)


def test_generic_vectors_get_a_row_in_the_printed_table(tmp_path):
    words = {"timepiece": "1 0", "watch": "1 0", "footwear": "0 1", "sandal": "0 1"}
    (tmp_path / "words.txt").write_text("".join(f"{w} {v} 0 0\n" for w, v in words.items()))
    ingested(tmp_path, 4000, {"embedding.vectors": "words.txt", "embedding.dimension": 4})
    lines = CliRunner().invoke(app, ["-C", str(tmp_path), "evaluate"]).stdout.splitlines()
    _, rows, auc, *_ = next(line for line in lines if line.startswith("pretrained")).split()
    assert (rows, float(auc) > 0.68) == ("750", True)
    assert any(line.startswith("context") for line in lines)


def test_only_the_group_that_carries_the_signal_shows_a_gain(project):
    first, *others = feature_group_gains(project)
    assert (first.group, first.gain.auc_loss_reduction_percent.low > 30) == ("similarity", True)
    assert {each.group for each in others} == {"lexical", "segments", "context"}
    assert all(abs(each.gain.log_loss_reduction.estimate) < 0.005 for each in others)


def test_an_empty_or_short_log_is_refused_with_the_remedy(make_project, tmp_path):
    with pytest.raises(ClickloomError, match="no labelled impressions"):
        evaluate(make_project())
    with pytest.raises(ClickloomError, match="cannot be split by time"):
        evaluate(ingested(tmp_path / "one", 1), search=True)
    with pytest.raises(ClickloomError, match=r"third quarter.*Ingest more"):
        evaluate(ingested(tmp_path / "short", 40))
