import numpy as np
import pytest

from clickloom_workers.stages.stretches import MINUTE_US, find_stretches, is_labelled

DAY = 1440


def stretches(per_minute, *changes, days=12, seed=0, patience_days=7):
    """In days. A change is (start, stop, factor) on a click rate that swings by day and hour."""
    rng, minutes = np.random.default_rng(seed), np.arange(days * DAY)
    swing = np.cos(minutes * 2 * np.pi / DAY)
    shown = rng.poisson(per_minute * (1 + 0.6 * swing))
    rate = 0.05 * (1 + 0.3 * swing) * rng.lognormal(0, 0.1, days * 24).repeat(60)
    for start, stop, factor in changes:
        rate[round(start * DAY) : round(stop * DAY)] *= factor
    columns = (each[shown > 0] for each in (minutes, shown, rng.binomial(shown, rate)))
    found = find_stretches(*columns, days * DAY * MINUTE_US, patience_days * DAY * MINUTE_US)
    assert all(is_labelled(found, np.array([each.start_us])) == [False] for each in found)
    return [(s.start_us / MINUTE_US / DAY, s.stop_us / MINUTE_US / DAY) for s in found]


@pytest.mark.parametrize("per_minute", [0.1, 3, 100, 100_000])
def test_healthy_stream_has_none_at_any_volume(per_minute):
    assert not any(stretches(per_minute, seed=seed) for seed in range(10))


@pytest.mark.parametrize("factor", [0, 0.1])
@pytest.mark.parametrize(("per_minute", "error"), [(3, 0.08), (1000, 0.002)])
def test_day_of_lost_clicks_is_found(per_minute, error, factor):
    assert stretches(per_minute, (5, 6, factor)) == [pytest.approx((5, 6), abs=error)]


def test_three_dead_minutes_of_a_busy_stream_are_found_with_their_neighbours():
    found = stretches(10_000, (5, 5 + 3 / DAY, 0))
    assert found == [pytest.approx((5 - 1 / DAY, 5 + 4 / DAY))]


def test_dead_stream_never_becomes_normal():
    assert stretches(100, (2, 12, 0)) == [pytest.approx((2, 12), abs=0.01)]


@pytest.mark.parametrize(("patience_days", "stop"), [(7, 9), (0, 12)])
def test_lasting_low_rate_becomes_normal_unless_told_never(patience_days, stop):
    found = stretches(100, (2, 12, 0.1), patience_days=patience_days)
    assert found == [pytest.approx((2, stop), abs=0.01)]


def test_burst_of_clicks_does_not_make_the_usual_rate_a_collapse():
    assert stretches(100, (1, 1.25, 10)) == []


@pytest.mark.parametrize("stop", [1, 12])
def test_clicks_that_begin_late_or_never_leave_the_start_unlabelled(stop):
    assert stretches(100, (0, stop, 0)) == [pytest.approx((0, stop), abs=0.01)]
