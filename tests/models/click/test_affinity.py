from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

from clickloom_models.click.affinity import Affinity
from clickloom_models.click.fit import ClickFitter
from clickloom_models.click.model import ClickModel
from clickloom_models.click.options import ModelOptions
from clickloom_models.metrics import auc
from tests.models.click.fitting import fit_click_model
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
def test_an_unknown_or_missing_id_has_no_taste(model, side, stranger):
    rows, clicked = tastes(1, 0.2)
    rows.hashes[side], totals = stranger, np.zeros(12_000)
    model.affinity.add(rows, totals)
    assert totals.std() < 0.1 and auc(clicked, totals) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("first", "stranger"), [(0, 14), (3, 0)])
def test_unlisted_id_takes_key_0s_factors_if_there_are_any(first, stranger):
    """Released models have no key 0."""
    keys, factors = np.array([first, 5, 9], np.uint64), np.array([[2], [3], [7]], np.float32)
    rows, totals = tastes(0, 0)[0].take(slice(3)), np.zeros(3)
    rows.hashes[:] = [[5, 6, 5], [9, 9, 8]]
    Affinity(2, keys, factors).add(rows, totals)
    assert totals.tolist() == [21, stranger, 0]


def test_refit_learns_the_tastes_of_users_who_came_after_the_fit():
    (rows, clicked), (later, later_clicked) = tastes(0, 0.2), tastes(1, 0.2)
    rows.hashes[0, 9000:] += 100
    later.hashes[0] += 100
    fitter = ClickFitter(ModelOptions(), top_only=False)
    before = fitter.fit(rows.take(slice(9000)), clicked[:9000]).predict(later)
    after = fitter.refit(rows, clicked).predict(later)
    assert auc(later_clicked, before) < 0.53 and auc(later_clicked, after) > 0.65


def test_factors_are_dropped_where_there_are_no_tastes_or_they_are_excluded():
    assert not fit(0).affinity.users
    assert not fit(0.2, exclude=("user_*",)).affinity.users
