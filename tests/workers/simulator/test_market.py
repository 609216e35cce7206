from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from clickloom_models.errors import ClickloomError
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.traffic import EXAMINATION

CLICKED = pl.col("click_timestamp").is_not_null()


def impressions_of(market):
    return pl.concat(chunk.impressions for chunk in market.chunks())


def fingerprint(log):
    """The number of clicks, and the sum of the clicked rows' numbers."""
    rows = log.with_row_index().filter(CLICKED)["index"].cast(pl.Int64)
    return len(rows), rows.sum()


def surprise_by(log, key):
    """Each group's clicks less its true probabilities, in standard deviations."""
    truth = pl.col("true_probability")
    surprise = (CLICKED.sum() - truth.sum()) / (truth * (1 - truth)).sum().sqrt()
    return log.group_by(key).agg(surprise=surprise)["surprise"]


@pytest.fixture(scope="module")
def chunks():
    return list(Market(250_000, seed=3).chunks())


@pytest.fixture(scope="module")
def log(chunks):
    return pl.concat(chunk.impressions for chunk in chunks)


def test_click_process_is_frozen(log):
    assert fingerprint(log) == (18352, 2296217041)


def test_same_seed_gives_the_same_log_and_another_seed_does_not():
    market = Market(2000, seed=1)
    first = impressions_of(market)
    assert first.equals(impressions_of(market))
    assert first.equals(impressions_of(Market(2000, seed=1)))
    assert not first.equals(impressions_of(Market(2000, seed=2)))


@pytest.mark.parametrize("count", [1, 7, 100_001])
def test_log_has_exactly_the_impressions_asked_for(count):
    log = impressions_of(Market(count))
    assert len(log) == log["impression_id"].n_unique() == count


def test_events_are_in_time_order_across_chunks_and_no_click_is_lost(chunks, log):
    times = pl.concat(
        pl.concat([chunk.impressions["timestamp"], chunk.clicks["timestamp"]]).sort()
        for chunk in chunks
    )
    assert times.is_sorted() and log["timestamp"].is_sorted()
    assert log["timestamp"][0] >= datetime(2026, 3, 1, tzinfo=UTC)
    assert log["timestamp"][-1].date() == datetime(2026, 3, 28).date()
    clicks = pl.concat(chunk.clicks for chunk in chunks).select("impression_id", "timestamp")
    expected = log.filter(CLICKED).select("impression_id", "click_timestamp")
    assert sorted(clicks.rows()) == sorted(expected.rows())


def test_pages_hold_distinct_ads_at_positions_from_one(log):
    assert not log.select("request_id", "ad_id").is_duplicated().any()
    assert log.select(
        (pl.col("position") == pl.int_range(pl.len()).over("request_id") + 1).all()
    ).item()


def test_clicks_follow_the_true_probability(log):
    for key in ("position", "device", pl.col("true_probability").rank() * 10 // pl.len()):
        assert surprise_by(log, key).abs().max() < 4


def test_better_ads_rank_higher_beyond_position_bias(log):
    rates = log.group_by("position").agg(pl.col("true_probability").mean()).sort("position")
    assert (np.diff(rates["true_probability"].to_numpy() / EXAMINATION) < 0).all()


@pytest.mark.parametrize(
    ("field", "words"), [("query", 3.281), ("title", 6.687), ("description", 8.784)]
)
def test_text_lengths_are_those_of_the_paper(log, field, words):
    assert log[field].str.split(" ").list.len().mean() == pytest.approx(words, abs=0.2)


@pytest.mark.parametrize("field", ["query", "user_id"])
def test_a_few_keys_are_heavy_and_many_are_seen_once(log, field):
    pages = log.filter(position=1)[field].drop_nulls().value_counts(sort=True)["count"]
    assert pages.head(len(pages) // 100).sum() > 0.15 * pages.sum()
    assert (pages == 1).mean() > 0.3


def test_new_ads_keep_arriving_under_one_owner_each(log):
    debut = log.group_by("ad_id").agg(pl.col("timestamp").min())["timestamp"]
    assert (debut > log["timestamp"][-1] - timedelta(days=7)).mean() > 0.1
    for child, parent in [
        ("ad_id", "ad_group_id"),
        ("ad_group_id", "campaign_id"),
        ("campaign_id", "advertiser_id"),
    ]:
        assert log.n_unique([child, parent]) == log[child].n_unique() > log[parent].n_unique()


def test_some_visitors_are_anonymous_and_some_clicks_are_late(log):
    assert 0.1 < log["user_id"].is_null().mean() < 0.14
    assert (log["user_id"].is_null() == log["age"].is_null()).all()
    delay = (log["click_timestamp"] - log["timestamp"]).drop_nulls()
    assert delay.min() > timedelta(0)
    assert 0.005 < (delay > timedelta(minutes=30)).mean() < 0.03


def test_shift_changes_which_ads_are_liked_from_then_on(log):
    shifted = impressions_of(Market(250_000, seed=3, shift_at=0.5))
    early = pl.col("timestamp") < datetime(2026, 3, 15, tzinfo=UTC)
    assert shifted.filter(early).equals(log.filter(early))

    def persistence(frame):
        truth = pl.col("true_probability")
        ads = (
            frame.filter(position=1)
            .group_by("ad_id")
            .agg(before=truth.filter(early).mean(), after=truth.filter(~early).mean())
        )
        return ads.drop_nulls().select(pl.corr("before", "after")).item()

    assert persistence(shifted) < persistence(log) - 0.15


@pytest.mark.parametrize("wrong", [{"impressions": 0}, {"seed": -1}, {"days": 0}, {"shift_at": 2}])
def test_impossible_market_is_refused(wrong):
    with pytest.raises(ClickloomError, match="Give"):
        Market(**{"impressions": 10, **wrong})
