from dataclasses import replace

import numpy as np
import pytest

from clickloom_models.click.options import PAPER, ModelOptions
from clickloom_models.errors import ClickloomError
from clickloom_models.metrics import auc, auc_difference, log_loss_difference
from tests.models.click.fitting import fit_click_model
from tests.models.click.market import market

ROWS, CLICKED, _ = market(30_000, interaction=1.5)
LATER, LATER_CLICKED, LATER_TRUTH = market(30_000, seed=1, interaction=1.5)


def predictions(rows=ROWS, clicked=CLICKED, *, top_only=False, weights=None, **options):
    model = fit_click_model(
        rows, clicked, ModelOptions(**options), top_only=top_only, weights=weights
    )
    return model.predict(LATER)


@pytest.mark.parametrize("top_only", [True, False])
def test_held_out_rows_are_ranked_well_and_calibrated_at_each_position(top_only):
    predicted = predictions(top_only=top_only)
    assert auc(LATER_CLICKED, predicted) > auc(LATER_CLICKED, LATER_TRUTH) - 0.045
    by_position = [np.bincount(LATER.positions, each)[1:] for each in (predicted, LATER_TRUTH)]
    assert by_position[0] == pytest.approx(by_position[1], rel=0.1)


def test_examination_is_not_mistaken_for_the_quality_of_the_ads_shown_there():
    random = np.random.default_rng(0)
    cosine = ROWS.values[ROWS.names.index("cosine_title")]
    positions = np.where(cosine + random.normal(0, 0.6, len(ROWS)) > 0, 1, 2).astype(np.int32)
    clicked = random.random(len(ROWS)) < (0.4 + 0.3 * cosine) / positions
    assert clicked[positions == 2].mean() / clicked[positions == 1].mean() < 0.35
    rows = replace(ROWS, positions=positions)
    model = fit_click_model(rows, clicked, ModelOptions(), top_only=True)
    assert model.examination == pytest.approx([1, 0.5], abs=0.05)


def test_examination_reaches_back_for_lower_rows_and_allows_for_the_level_then(monkeypatch):
    monkeypatch.setattr("clickloom_models.click.fit._CALIBRATION_CLICKS", 1000)
    random, is_early = np.random.default_rng(0), np.arange(len(ROWS)) < len(ROWS) // 2
    positions = 1 + (random.random(len(ROWS)) < 0.08).astype(np.int32)
    positions[:30] = 3
    clicked = random.random(len(ROWS)) < np.where(is_early, 0.6, 0.3) / positions
    options = ModelOptions(trees=0, context=False, segments=0, ucoec=False)
    model = fit_click_model(replace(ROWS, positions=positions), clicked, options, top_only=True)
    assert len(model.examination) == 3 and model.examination[1] == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(
    "finder", [{}, {"trees": 0, "conjunctions": (("cosine_title", "title_overlap"),)}]
)
def test_an_interaction_is_found_by_trees_or_a_configured_conjunction(finder):
    assert log_loss_difference(LATER_CLICKED, predictions(**finder), predictions(trees=0)).high < 0


def test_a_users_taste_for_a_group_of_queries_is_learned_by_segments():
    def tastes(rows, seed):
        popular = rows.values[rows.names.index("query_impressions")] > 55
        liked = popular == rows.hashes[0] % 2
        return np.random.default_rng(seed).random(len(rows)) < np.where(liked, 0.4, 0.1)

    clicked, later = tastes(ROWS, 5), tastes(LATER, 6)
    assert auc(later, predictions(clicked=clicked, trees=0)) > 0.6
    assert auc(later, predictions(clicked=clicked, trees=0, segments=0)) < 0.52


def test_sampled_negatives_with_weights_stay_calibrated():
    kept = np.flatnonzero(CLICKED | (np.random.default_rng(2).random(len(ROWS)) < 0.25))
    weights = np.where(CLICKED[kept], 1, 4)
    predicted = predictions(ROWS.take(kept), CLICKED[kept], top_only=True, weights=weights)
    assert predicted.mean() == pytest.approx(LATER_TRUTH.mean(), rel=0.05)


def test_labels_that_follow_only_position_give_a_flat_model_at_the_top():
    random = np.random.default_rng(3)
    clicked, later = (random.random(len(r)) < 0.3 / r.positions for r in (ROWS, LATER))
    top = LATER.positions == 1
    predicted = predictions(clicked=clicked, top_only=True)[top]
    gain = auc_difference(later[top], predicted, np.zeros(top.sum()), level=0.99)
    assert gain.low < 0 < gain.high
    assert predicted.std() < 0.02


def test_the_same_rows_give_the_same_model():
    rows, clicked = ROWS.take(slice(3000)), CLICKED[:3000]
    np.testing.assert_array_equal(predictions(rows, clicked), predictions(rows, clicked))


@pytest.mark.parametrize(
    "options",
    [{}, PAPER, {"segments": 0, "ucoec": False, "context": False, "selection": False}],
)
def test_a_few_hundred_rows_beat_the_constant_rate(options):
    predicted = predictions(ROWS.take(slice(400)), CLICKED[:400], top_only=True, **options)
    constant = np.full(len(LATER), LATER_CLICKED.mean())
    assert log_loss_difference(LATER_CLICKED, predicted, constant).high < 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("click", [0, 49])
@pytest.mark.parametrize("value", [np.nan, 0.0])
def test_one_click_and_no_usable_feature_give_the_observed_rate(click, value):
    rows = ROWS.take(slice(50))
    rows.values[:], rows.hashes[:], rows.times_us[:], rows.positions[:] = value, 0, 0, 1
    assert predictions(rows, np.arange(50) == click, top_only=True) == pytest.approx(0.02, rel=1e-3)


def test_excluded_features_do_not_enter_the_model():
    options = ModelOptions(exclude=("user_*", "device"))
    model = fit_click_model(ROWS.take(slice(500)), CLICKED[:500], options, top_only=False)
    assert "ad_coec" in model.encoder.names
    assert not [name for name in model.encoder.names if "user" in name or name == "device"]


def test_no_click_at_the_top_is_refused_with_the_remedy():
    with pytest.raises(ClickloomError, match=r"with 0 clicks.*train\.positions"):
        predictions(clicked=CLICKED & (ROWS.positions > 1), top_only=True)


def test_a_conjunction_of_an_unknown_feature_is_refused():
    with pytest.raises(ClickloomError, match="'ad_ceoc'"):
        predictions(conjunctions=(("ad_ceoc", "hour"),))


def test_starting_from_the_trend_beats_fitting_each_bin_alone():
    rows, clicked, _ = market(5000)
    later, later_clicked, _ = market(30_000, seed=1)
    smooth, rough = (
        fit_click_model(rows, clicked, ModelOptions(**options), top_only=False).predict(later)
        for options in ({**PAPER, "trend": True}, PAPER)
    )
    assert log_loss_difference(later_clicked, smooth, rough).high < 0


def test_raw_counts_enter_only_for_users_or_when_asked_for():
    def raw(**options):
        model = fit_click_model(
            ROWS.take(slice(500)), CLICKED[:500], ModelOptions(**options), top_only=False
        )
        return {"ad_clicks", "user_clicks", "query_impressions"} & set(model.encoder.names)

    assert raw() == {"user_clicks"}
    assert raw(conjunctions=(("ad_clicks", "hour"),)) == {"user_clicks", "ad_clicks"}
    assert len(raw(raw_counts=True)) == 3
