import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.log.reader import Log, open_log
from clickloom_workers.pipeline.click_outages import (
    MINUTE_US,
    LabelWatch,
    find_outages,
    is_labelled,
)
from tests.workers.training.conftest import QUICK, START_US, feed

DAY = 1440


def outages(per_minute, *changes, days=12, seed=0, patience_days=7):
    """In days. A change is (start, stop, factor) on a click rate that swings by day and hour."""
    rng, minutes = np.random.default_rng(seed), np.arange(days * DAY)
    swing = np.cos(minutes * 2 * np.pi / DAY)
    shown = rng.poisson(per_minute * (1 + 0.6 * swing))
    rate = 0.05 * (1 + 0.3 * swing) * rng.lognormal(0, 0.1, days * 24).repeat(60)
    for start, stop, factor in changes:
        rate[round(start * DAY) : round(stop * DAY)] *= factor
    columns = (each[shown > 0] for each in (minutes, shown, shown, rng.binomial(shown, rate)))
    found = find_outages(*columns, days * DAY * MINUTE_US, patience_days * DAY * MINUTE_US)
    assert all(is_labelled(found, np.array([each.start_us])) == [False] for each in found)
    return [(s.start_us / MINUTE_US / DAY, s.stop_us / MINUTE_US / DAY) for s in found]


@pytest.mark.parametrize("per_minute", [0.1, 3, 100, 100_000])
def test_healthy_stream_has_none_at_any_volume(per_minute):
    assert not any(outages(per_minute, seed=seed) for seed in range(10))


@pytest.mark.parametrize("factor", [0, 0.1])
@pytest.mark.parametrize(("per_minute", "error"), [(3, 0.08), (1000, 0.002)])
def test_day_of_lost_clicks_is_found(per_minute, error, factor):
    assert outages(per_minute, (5, 6, factor)) == [pytest.approx((5, 6), abs=error)]


def test_three_dead_minutes_of_a_busy_stream_are_found_with_their_neighbours():
    found = outages(10_000, (5, 5 + 3 / DAY, 0))
    assert found == [pytest.approx((5 - 1 / DAY, 5 + 4 / DAY))]


def test_dead_stream_never_becomes_normal():
    assert outages(100, (2, 12, 0)) == [pytest.approx((2, 12), abs=0.01)]


@pytest.mark.parametrize(("patience_days", "stop"), [(7, 9), (0, 12)])
def test_lasting_low_rate_becomes_normal_unless_told_never(patience_days, stop):
    found = outages(100, (2, 12, 0.1), patience_days=patience_days)
    assert found == [pytest.approx((2, stop), abs=0.01)]


def test_burst_of_clicks_does_not_make_the_usual_rate_a_collapse():
    assert outages(100, (1, 1.25, 10)) == []


@pytest.mark.parametrize("stop", [1, 12])
def test_clicks_that_begin_late_or_never_leave_the_start_unlabelled(stop):
    assert outages(100, (0, stop, 0)) == [pytest.approx((0, stop), abs=0.01)]


def pages(start, stop, ads, clicked):
    """Twenty pages a minute. Every other one has a click, on each of `clicked` in turn."""
    page = pl.int_range(20 * start, 20 * stop, eager=True).alias("page").to_frame()
    rows = page.join(pl.DataFrame({"position": range(1, ads + 1)}), how="cross")
    chosen = (pl.col("page") // 2 % max(clicked, 1)) + 1
    return rows.select(
        "position",
        timestamp=START_US // 1_000_000 + 3 * pl.col("page"),
        impression_id=pl.format("{}-{}", "page", "position"),
        ad_id=pl.format("a{}", "position"),
        clicked=(pl.col("page") % 2 == 0) & (pl.col("position") == chosen) & (clicked > 0),
    )


def unlabelled_minutes(project):
    spans = ((each.start_us, each.stop_us) for each in read_labels(project).unlabelled)
    return [tuple(round((us - START_US) / MINUTE_US) for us in span) for span in spans]


@pytest.mark.parametrize(("ads", "clicked"), [(15, 3), (15, 15), (100, 3)])
def test_pages_that_grow_with_the_same_clicks_are_no_outage(make_project, ads, clicked):
    project = make_project(QUICK)
    feed(project, pl.concat([pages(0, 60, 3, 3), pages(60, 90, ads, clicked)]))
    assert project.manifest().event_counts.clicks == 900 and unlabelled_minutes(project) == []


def test_pages_that_shrink_and_lose_the_clicks_of_their_lower_ads_are_no_outage(make_project):
    project, shrunk = make_project(QUICK), pages(60, 180, 15, 15).filter(pl.col("position") <= 3)
    feed(project, pl.concat([pages(0, 60, 15, 15), shrunk]))
    assert unlabelled_minutes(project) == []


@pytest.mark.parametrize("died", [60, 75])
def test_clicks_that_die_as_pages_grow_or_afterwards_are_found(make_project, died):
    project = make_project(QUICK)
    feed(project, pl.concat([pages(0, 60, 3, 3), pages(60, died, 15, 3), pages(died, 90, 15, 0)]))
    assert unlabelled_minutes(project) == [(died - 1, 90)]
    assert 100 < read_labels(project).outage.expected_clicks < 12 * (90 - died)


def test_minutes_after_the_streams_time_are_neither_closed_nor_judged(make_project):
    project, newest_us = make_project(QUICK), START_US + 60 * MINUTE_US - 3_000_000
    feed(project, pl.concat([pages(0, 60, 3, 3), pages(9000, 9010, 3, 0)]))
    with open_log(project.log) as log:
        capped = Log(log.folder, replace(log.manifest, newest_us=newest_us))
        labels = LabelWatch(project.settings, log.manifest.labels).update(capped, 1 << 62)
    assert (labels.closed_us, labels.unlabelled) == (newest_us + 1, ())
