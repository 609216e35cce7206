from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from clickloom_models.click.options import ModelOptions
from clickloom_models.click.sources import fit_sources
from tests.models.click.market import market

ROWS = market(500)[0]
GIVEN = dict(zip(ROWS.names, ROWS.values, strict=True))


def numbers(rows=ROWS, **options):
    sources = fit_sources(rows, ModelOptions(**options))
    return dict(zip(sources.names, sources.numbers(rows, 0), strict=True))


def test_coec_is_smoothed_toward_the_nearest_ancestor_that_has_counters():
    parent = GIVEN["advertiser_coec"]
    own = (GIVEN["ad_clicks"] + 3 * np.nan_to_num(parent, nan=1)) / (
        GIVEN["ad_expected_clicks"] + 3
    )
    found = numbers(parent_clicks=3)["ad_smoothed_coec"]
    np.testing.assert_allclose(found, np.where(np.isnan(own), parent, own), rtol=1e-5)


def test_user_features_below_the_threshold_are_missing():
    found = numbers(user_min_impressions=100)
    for family in ("user", "user_ad"):
        assert (
            np.isfinite(found[f"{family}_coec"]) == (GIVEN[f"{family}_impressions"] >= 100)
        ).all()
    np.testing.assert_array_equal(found["ad_coec"], GIVEN["ad_coec"])


def test_hour_and_weekday_follow_the_calendar():
    seconds = np.arange(500) * 50_000 - 1_000_000
    found = numbers(replace(ROWS, times_us=seconds * 1_000_000))
    moments = [datetime.fromtimestamp(second, UTC) for second in seconds]
    assert found["hour"].tolist() == [moment.hour for moment in moments]
    assert found["weekday"].tolist() == [moment.weekday() for moment in moments]


def test_circular_parents_are_refused():
    with pytest.raises(ValueError, match="its own ancestor"):
        ModelOptions(parents={"ad": "url", "url": "ad"})


def test_exposure_is_expected_clicks_per_impression():
    rows = ROWS.take(slice(None))
    rows.values[rows.names.index("ad_expected_clicks")] *= np.linspace(1, 2, 500)
    expected = np.linspace(0.15, 0.3, 500) * np.sign(GIVEN["ad_impressions"])
    np.testing.assert_allclose(numbers(rows)["ad_exposure"], expected, rtol=1e-5)
