import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from clickloom_models.click.ftrl import fit_ftrl
from clickloom_models.metrics import log_loss


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("l1", [2.0, 40.0])
def test_weights_agree_with_scikit_learn_in_held_out_loss_and_sparsity(l1):
    random = np.random.default_rng(0)
    codes, terms, fit = random.integers(0, 8, (30_000, 20), np.uint8), np.arange(20), 20_000
    truth = random.normal(0, 0.5, (20, 8)) * (terms < 8)[:, None]
    clicked = random.random(len(codes)) < expit(truth[terms, codes].sum(axis=1) - 1.5)
    weights = random.uniform(0.5, 1.5, fit).astype(np.float32)
    base = np.log(clicked.mean() / (1 - clicked.mean()))
    labels, offsets = clicked[:fit].astype(np.float32), np.full(fit, base, np.float32)

    ours = fit_ftrl(codes[:fit], labels, weights, offsets, rate=0.1, l1=l1, passes=5)
    matrix = OneHotEncoder().fit_transform(codes)
    theirs = LogisticRegression(alpha=l1, l1_ratio=1, solver="saga", random_state=0)
    theirs.fit(matrix[:fit], labels, sample_weight=weights)

    our_loss = log_loss(clicked[fit:], expit(base + ours[terms, codes[fit:]].sum(axis=1)))
    their_loss = log_loss(clicked[fit:], theirs.predict_proba(matrix[fit:])[:, 1])
    assert our_loss == pytest.approx(their_loss, rel=0.003)
    assert np.mean(abs(ours[:, :8]) < 0.01) == pytest.approx(
        np.mean(abs(theirs.coef_) < 0.01), abs=0.1
    )


@pytest.mark.parametrize("rate", [0.003, 0.02, 0.1])
def test_many_copies_of_one_feature_do_not_make_a_batch_overshoot(rate):
    random = np.random.default_rng(0)
    feature = random.integers(0, 2, 20_003, np.uint8)
    labels = (random.random(len(feature)) < np.where(feature, 0.7, 0.4)).astype(np.float32)
    design, ones = np.repeat(feature[:, None], 200, axis=1), np.ones_like(labels)
    found = fit_ftrl(design, labels, ones, 0 * ones, rate=rate, l1=0, passes=1)
    assert expit(found[:, :2].sum(axis=0)) == pytest.approx([0.4, 0.7], abs=0.08)
