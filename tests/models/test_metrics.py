import numpy as np
import pytest
from sklearn import metrics as reference

from clickloom_models import metrics


def scored(count, seed=0):
    random = np.random.default_rng(seed)
    truth = random.beta(2, 6, count)
    first, second = np.clip(truth + random.normal(0, 0.1, (2, count)), 0.01, 0.99).round(2)
    return random.random(count) < truth, first, second


@pytest.mark.parametrize("weights", [None, np.random.default_rng(1).uniform(1, 9, 2000)])
def test_quality_with_ties_agrees_with_scikit_learn(weights):
    clicked, predicted, _ = scored(2000)
    rate = np.average(clicked, weights=weights)
    loss = reference.log_loss(clicked, predicted, sample_weight=weights)
    constant = reference.log_loss(clicked, np.full(2000, rate), sample_weight=weights)
    found = metrics.quality(clicked, predicted, weights)
    assert (found.rows, found.clicks) == (2000, clicked.sum())
    assert found.auc == pytest.approx(
        reference.roc_auc_score(clicked, predicted, sample_weight=weights)
    )
    assert found.log_loss == pytest.approx(loss)
    assert found.normalized_entropy == pytest.approx(loss / constant)
    assert found.calibration == pytest.approx(np.average(predicted, weights=weights) / rate)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [0, 5])
def test_no_clicks_leave_measures_undefined(count):
    clicked, predicted = np.zeros(count), np.full(count, 0.1)
    found = metrics.quality(clicked, predicted)
    assert np.isnan([found.auc, found.normalized_entropy, found.calibration]).all()
    assert np.isnan(metrics.auc_difference(clicked, predicted, predicted).low)


def test_auc_interval_equals_delong_over_every_pair():
    clicked, first, second = scored(400)
    wins = [np.sign(p[clicked, None] - p[~clicked]) / 2 for p in (first, second)]
    gaps = wins[0] - wins[1]
    variance = sum(m.var(ddof=1) / len(m) for m in (gaps.mean(axis=0), gaps.mean(axis=1)))
    found = metrics.auc_difference(clicked, first, second)
    assert found.estimate == pytest.approx(gaps.mean())
    assert found.high - found.estimate == pytest.approx(1.959964 * variance**0.5)


@pytest.mark.parametrize("difference", [metrics.auc_difference, metrics.log_loss_difference])
def test_intervals_of_equally_good_models_cover_zero_as_often_as_stated(difference):
    weights = np.random.default_rng(0).uniform(1, 9, 500)
    intervals = [difference(*scored(500, seed), weights) for seed in range(400)]
    assert 0.92 < np.mean([each.low < 0 < each.high for each in intervals]) < 0.98
