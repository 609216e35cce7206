from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

from clickloom_models.click.fit import fit_click_model
from clickloom_models.click.model import ClickModel
from clickloom_models.click.options import ModelOptions
from clickloom_models.metrics import auc
from tests.models.click.market import market


def tastes(seed, strength):
    """Even users like even ads, and odd users odd ones, so neither has a rate of its own."""
    random = np.random.default_rng(seed)
    users, ads = hashes = random.integers(1, 101, (2, 12_000), np.uint64)
    rows = replace(market(12_000, seed)[0], fields=("user_id", "ad_id"), hashes=hashes)
    return rows, random.random(12_000) < 0.3 + strength * np.where((users + ads) % 2, -1, 1)


def fit(strength, **options):
    return fit_click_model(*tastes(0, strength), ModelOptions(**options), top_only=False)


@pytest.fixture(scope="module")
def model():
    return fit(0.2)


def test_tastes_that_no_feature_shows_are_learned_saved_and_explained(model, tmp_path):
    model.save(tmp_path / "model")
    rows, clicked = tastes(1, 0.2)
    predicted = ClickModel.load(tmp_path / "model").predict(rows)
    assert auc(clicked, predicted) > 0.7
    found = model.explain(rows)
    assert auc(clicked, found.contributions[found.names.index("user_ad_affinity")]) > 0.7
    total = found.base + found.contributions.sum(axis=0)
    np.testing.assert_allclose(total, logit(predicted), atol=1e-5)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("stranger", [0, 101])
def test_an_unknown_or_missing_id_has_no_affinity(model, side, stranger):
    rows, totals = tastes(1, 0)[0], np.zeros(12_000)
    rows.hashes[side] = stranger
    model.affinity.add(rows, totals)
    assert not totals.any()


def test_factors_are_dropped_where_there_are_no_tastes_or_they_are_excluded():
    assert not fit(0).affinity.users
    assert not fit(0.2, exclude=("user_*",)).affinity.users
