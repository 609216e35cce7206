"""The checks of tests/verify.py, for a log that has lost its oldest rows or some of their ids."""

import pytest

from clickloom_featurestore.features.history import open_history


def assert_retained_history_matches(project, reference, every=41, tolerance=1e-12):
    by_place = {(r["time_us"], r["position"], str(r["ad_id"])): r for r in reference.impressions}
    start_us, checked = project.manifest().start_us, 0
    with open_history(project) as history:
        for impressions, features in history.logged():
            for at in range(0, len(impressions), every):
                row = by_place[impressions.select("time_us", "position", "ad_id").row(at)]
                expected = reference.features(row, row["time_us"])
                found = dict(zip(features.names, features.values[:, at].tolist(), strict=True))
                assert {name: found[name] for name in expected} == pytest.approx(
                    expected, rel=1e-7, abs=tolerance, nan_ok=True
                )
            checked += len(impressions)
    assert checked == sum(row["time_us"] >= start_us for row in reference.impressions)
