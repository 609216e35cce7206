import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

from clickloom_models.click import archive
from clickloom_models.click.model import ClickModel
from clickloom_models.click.options import ModelOptions
from clickloom_models.errors import ClickloomError
from tests.models.click.fitting import fit_click_model
from tests.models.click.market import market

ROWS = market(2500, seed=1)[0]


@pytest.fixture(scope="module")
def model():
    return fit_click_model(*market(10_000)[:2], ModelOptions(), top_only=True)


@pytest.mark.parametrize("part", [slice(0), slice(7, 8), slice(990, 1010)])
def test_a_rows_prediction_does_not_depend_on_its_batch(model, part):
    np.testing.assert_allclose(model.predict(ROWS.take(part)), model.predict(ROWS)[part])


def test_features_match_by_name_and_absent_ones_are_missing(model):
    blanked = ROWS.take(slice(None))
    blanked.values[:6], blanked.hashes[:] = np.nan, 0
    fewer = replace(
        ROWS,
        names=ROWS.names[:5:-1],
        values=ROWS.values[:5:-1].copy(),
        fields=(),
        hashes=ROWS.hashes[:0],
    )
    np.testing.assert_array_equal(model.predict(fewer), model.predict(blanked))
    assert (model.predict(fewer) != model.predict(ROWS)).any()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -5, 0, 3e38])
def test_wild_values_and_positions_still_give_probabilities(model, value):
    rows = ROWS.take(slice(4))
    rows.values[:], rows.positions[:] = value, [-1, 0, 1, 2**31 - 1]
    predicted = model.predict(rows)
    assert ((predicted > 0) & (predicted < 1)).all()


def test_contributions_add_up_to_the_log_odds_and_follow_the_cause(model):
    found = model.explain(ROWS)
    total = found.base + found.contributions.sum(axis=0)
    np.testing.assert_allclose(total, logit(model.predict(ROWS)), atol=1e-5)
    shares = dict(zip(found.names, found.contributions, strict=True))
    assert (
        np.corrcoef(shares["cosine_title"], ROWS.values[ROWS.names.index("cosine_title")])[0, 1]
        > 0.4
    )
    assert shares["position"][ROWS.positions == 3].max() < -0.5


def test_ucoec_is_the_users_ctr_over_that_of_users_who_saw_as_many_ads(model):
    def counts(rows):
        clicks, seen = (
            rows.values[rows.names.index(f"user_{n}")] for n in ("clicks", "impressions")
        )
        return clicks / seen, (seen >= 31) & (seen < 63)

    trained, clicked, _ = market(10_000)
    ctr, group = counts(ROWS)
    names, values = model.encoder.measures.names, model.encoder.measures.numbers(ROWS)
    ucoec = values[names.index("user_ucoec")]
    assert ucoec[group] == pytest.approx(ctr[group] / clicked[counts(trained)[1]].mean(), rel=0.01)
    assert np.isnan(ucoec[np.isnan(ctr)]).all()
    assert np.isfinite(values[names.index("segment_query_ad_coec")]).mean() > 0.99


def test_derived_columns_of_the_fitted_rows_do_not_depend_on_their_labels(model):
    rows, clicked, _ = market(10_000)
    flipped = fit_click_model(rows, ~clicked, ModelOptions(trees=0), top_only=True)
    ours, theirs = (each.encoder.measures.sources for each in (model, flipped))
    assert {"query_ad_smoothed_coec", "ad_exposure"} <= {*ours.smoothed, *ours.exposures}
    np.testing.assert_equal(theirs.numbers(rows, 0), ours.numbers(rows, 0))


def test_a_saved_model_predicts_the_same_without_scikit_learn(model, tmp_path):
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(
        ClickModel.load(tmp_path / "model").predict(ROWS), model.predict(ROWS)
    )
    script = """
import sys, pathlib
from clickloom_models.click.model import ClickModel
from tests.models.click.market import market
ClickModel.load(pathlib.Path(sys.argv[1])).predict(market(5)[0])
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], check=True)


def test_a_damaged_file_is_refused_or_predicts_the_same(model, tmp_path):
    path = tmp_path / "model"
    model.save(path)
    whole, rows, refused = path.read_bytes(), ROWS.take(slice(200)), 0
    for at in np.linspace(0, len(whole) - 1, 60).astype(int):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(
                    ClickModel.load(path).predict(rows), model.predict(rows)
                )
            except ClickloomError:
                refused += 1
    assert refused > 100


def test_another_format_is_refused_with_the_remedy(model, tmp_path, monkeypatch):
    model.save(tmp_path / "model")
    monkeypatch.setattr(archive, "FORMAT", archive.FORMAT + 1)
    with pytest.raises(ClickloomError, match=r"has format.*Train a new one"):
        ClickModel.load(tmp_path / "model")
