"""Timestamp outliers are logged, move nothing, and count once the stream gets to them."""

import json
import random
import shutil
import time
from itertools import batched, groupby, pairwise

import numpy as np
import polars as pl
import pytest

from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.labels import read_labels
from clickloom_workers.events.messages import MessageDecoder
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.status import status
from clickloom_workers.maintenance.forget import forget
from clickloom_workers.maintenance.rebuild import rebuild
from clickloom_workers.pipeline.pipeline import open_pipeline
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from tests.conftest import clickloom, new_project, read_events, write_lines
from tests.infra.topics import kafka_settings, produce_lines
from tests.reference import Reference, time_us
from tests.traffic import spread
from tests.verify import (
    assert_counters_match,
    assert_history_matches,
    assert_log_matches,
    logged_impressions,
)

HOUR_MS, DAY_MS = 3_600_000, 86_400_000


@pytest.fixture(scope="module")
def month(tmp_path_factory):
    """In time order, with times in milliseconds."""
    write_events(Market(3000, seed=11), path := tmp_path_factory.mktemp("month") / "events.jsonl")
    events = [
        each | {"timestamp": time_us(each["timestamp"]) // 1000} for each in read_events(path)
    ]
    return sorted(events, key=lambda each: each["timestamp"])


def now_ms():
    return int(time.time() * 1000)


def stamped(month, *times_ms, **fields):
    """Copies of the commonest ad's first impression, with new ids."""
    shown = [each for each in month if each["type"] == "impression"]
    ad = pl.Series([each["ad_id"] for each in shown]).mode().min()
    model = next(each for each in shown if each["ad_id"] == ad) | {"position": 1} | fields
    return [
        model | {"impression_id": f"x{at}-{n}", "request_id": f"x{at}-{n}", "timestamp": at}
        for n, at in enumerate(times_ms)
    ]


def feed(project, *batches):
    """As a stream gives them: each list is one commit, in the order given."""
    decoder = MessageDecoder(project.settings)
    with project.writer_lock(), open_pipeline(project) as pipeline:
        for events in batches:
            lines = [json.dumps(each).encode() for each in events]
            pipeline.process(decoder.decode(lines, str, None))


def scored_share(project, last):
    rows = logged_impressions(project).sort("time_us").filter(pl.col("impression_id") < "x")
    return rows.tail(last)["cosine_title"].is_not_null().mean()


@pytest.mark.parametrize("place", [0, 1500])
def test_two_stamped_today_in_a_kafka_replay_spoil_nothing(
    month, place, make_project, broker, tmp_path
):
    topic = broker.create_topic(1)
    project = make_project(kafka_settings(broker, topic, topic))
    events = [*month[:place], *stamped(month, now_ms() - 5000, now_ms()), *month[place:]]
    for part in (events[: place + 2], events[place + 2 : 2400], events[2400:]):
        produce_lines(broker, ((topic, json.dumps(each).encode()) for each in part))
        clickloom(project.folder, "worker", "--until-caught-up")
    found, reference = status(project), Reference(month, project.settings)
    assert (found["impressions"], found["rejected"]) == (3002, 0)
    assert any("stamped later" in check.message for check in found["checks"])
    assert_counters_match(project, reference)
    assert scored_share(project, 500) > 0.8
    rebuild(project)
    assert_counters_match(project, reference)
    assert read_labels(project).closed_us <= reference.newest_us + 1


def test_row_six_days_ahead_in_daily_files_counts_when_its_day_comes(month, make_project, tmp_path):
    project, seen = make_project(), []
    days = [list(each) for _, each in groupby(month, lambda event: event["timestamp"] // DAY_MS)]
    ahead = stamped(month, days[9][-1]["timestamp"] + 6 * DAY_MS)
    for number, day in enumerate(days[:18]):
        seen += day
        ingest(project, [write_lines(tmp_path / f"{number}.jsonl", day + ahead * (number == 9))])
        if number == 12:
            assert_counters_match(project, Reference(seen, project.settings))
            assert scored_share(project, 250) > 0.8
    reference = Reference(seen + ahead, project.settings)
    assert_counters_match(project, reference)
    assert_history_matches(project, reference)


def test_one_request_of_2000_ads_is_one_outlier(month, make_project, tmp_path):
    ads = [{"ad_id": f"new{number}"} for number in range(2000)]
    page = {"type": "request", "request_id": "long", "timestamp": now_ms(), "ads": ads}
    ingest(project := make_project(), [write_lines(tmp_path / "events.jsonl", [*month, page])])
    assert project.manifest().event_counts.impressions == 5000
    assert_counters_match(project, Reference(month, project.settings))


@pytest.mark.parametrize("seed", range(4))
def test_order_batches_and_restarts_give_the_same_counters(month, make_project, seed):
    chance, end_ms = random.Random(seed), month[-1]["timestamp"]
    outliers = stamped(month, *(end_ms + chance.randint(5, 250) * DAY_MS for _ in range(20)))
    outliers += [{**each, "type": "click"} for each in outliers[:5]]
    ads = [each for each in month if each["type"] == "ad"]
    events = [each for each in month if each["type"] != "ad"] + outliers[1:]
    chance.shuffle(events)
    cuts = sorted(chance.sample(range(len(events)), 12))
    batches = [events[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    project = make_project()
    feed(project, ads, outliers[:1], *batches[:6])
    feed(project, *batches[6:])
    assert_counters_match(project, Reference(month, project.settings))


def test_stream_that_resumes_after_a_pause_is_followed(month, make_project, monkeypatch):
    monkeypatch.setattr(
        "clickloom_workers.pipeline.outliers.KEPT_ROWS", 4
    )  # so the log is read too
    project, start_ms = make_project(), month[-1]["timestamp"] + 20 * DAY_MS
    later = stamped(month, *(start_ms + 1000 * (second // 3) for second in range(150)))
    later = [each | {"user_id": f"u{number}"} for number, each in enumerate(later)]
    clicks = [{**each, "type": "click", "timestamp": each["timestamp"] + 9} for each in later[:9]]
    feed(project, month, later[:20] + clicks)
    assert_counters_match(project, Reference(month, project.settings))
    feed(project, later[20:40], later[40:50], later[50:])
    assert_counters_match(project, Reference(month + later + clicks, project.settings))


def test_failure_while_outliers_are_counted_counts_each_once(month, make_project, monkeypatch):
    from clickloom_featurestore.storage.store import EntryStore

    project = make_project({"counters.memory": "256KiB"})  # a few rows at a time
    later = stamped(month, *[month[-1]["timestamp"] + 20 * DAY_MS] * 200, user_id=None)
    feed(project, month, later[:50])
    reserve = EntryStore.reserve

    def flush_and_fail(store, keys, slots):
        if store.position.get("released"):
            store.flush()
            raise KeyboardInterrupt
        return reserve(store, keys, slots)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EntryStore, "reserve", flush_and_fail)
        feed(project, later[50:])
    feed(project)
    assert_counters_match(project, Reference(month + later, project.settings))


def test_events_from_the_future_count_alike_whenever_they_are_read(
    month, make_project, monkeypatch, tmp_path
):
    shift_ms = now_ms() - month[-1]["timestamp"] + 2 * DAY_MS
    events = [each | {"timestamp": each["timestamp"] + shift_ms} for each in month]
    path = write_lines(tmp_path / "events.jsonl", [each for each in events if each["type"] != "ad"])
    early, late = make_project(), make_project()
    assert ingest(early, [path]).added.rejected == 0
    assert early.manifest().newest_us < (now_ms() + 2 * HOUR_MS) * 1000
    time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() + 3 * DAY_MS * 10**6)
    for project in (early, late):
        ingest(project, [path])
        assert_counters_match(project, Reference(read_events(path), project.settings))
    assert early.manifest().event_counts == late.manifest().event_counts


def has_title_and_gender(project, row, title, gender):
    reader, keys = OnlineReader(project), {name: [row[name]] for name in ("ad_id", "user_id")}
    given = reader.read(keys | {"title": [title], "gender": [gender]})
    return np.array_equal(reader.read(keys).hashes, given.hashes)


@pytest.mark.parametrize("comes_first", [True, False])
def test_outlier_does_not_pin_its_ads_title_or_its_users_profile(month, make_project, comes_first):
    project, end_ms = make_project(), month[-1]["timestamp"]
    outlier = stamped(month, now_ms(), title="wrong words", user_id="u", gender="f")
    change = stamped(month, end_ms + HOUR_MS, title="new words", user_id="u", gender="m")
    feed(project, *([outlier, month, change] if comes_first else [month, change, outlier]))
    assert has_title_and_gender(project, change[0], "new words", "m")
    shutil.rmtree(project.catalogue)
    rebuild(project)
    assert has_title_and_gender(project, change[0], "new words", "m")


def test_title_of_a_row_that_is_ahead_holds_only_from_its_own_time(month, make_project):
    project, end_ms = make_project(), month[-1]["timestamp"]
    ahead = stamped(month, end_ms + 6 * DAY_MS, title="next week", user_id="u", gender="f")
    times_ms = (end_ms + 600_000 * step for step in range(1, 7 * 144))
    untitled = stamped(month, *times_ms, title=None, user_id=None)
    feed(project, month, ahead, untitled[:400])
    feed(project, untitled[400:700], untitled[700:])
    reference = Reference(month + ahead + untitled, project.settings)
    assert_log_matches(project, reference)
    assert has_title_and_gender(project, ahead[0], "next week", "f")


def test_outliers_age_nothing_out_of_retention(month, make_project, tmp_path):
    project = make_project({"retention.log": "32d"})
    years = stamped(month, *(now_ms() + day * DAY_MS for day in range(400, 460) for _ in range(20)))
    ingest(project, [write_lines(tmp_path / "events.jsonl", month + years)])
    assert len(logged_impressions(project)) == 4200


def test_small_logs_and_max_gap_none_count_everything(month, make_project, tmp_path):
    few = [each for each in month if each["type"] == "impression"][:10]
    for events, settings in ((few, {}), (month, {"input.max_gap": "none"})):
        events = events + stamped(month, month[-1]["timestamp"] + 6 * DAY_MS)
        ingest(project := make_project(settings), [write_lines(tmp_path / "log.jsonl", events)])
        assert project.manifest().newest_us == events[-1]["timestamp"] * 1000


def test_shop_that_closes_each_night_counts_the_mornings_first_impression(month, make_project):
    start_ms = month[0]["timestamp"] // DAY_MS * DAY_MS
    days = (start_ms + day * DAY_MS + 90_000 * step for day in range(6) for step in range(300))
    events = stamped(month, *days, start_ms + 6 * DAY_MS)
    feed(project := make_project(), events[:-1], events[-1:])
    assert project.manifest().newest_us == events[-1]["timestamp"] * 1000


def test_one_user_with_a_wrong_clock_is_an_outlier_for_longer(month, make_project):
    outliers = stamped(month, *(now_ms() - second * 1000 for second in range(400)), user_id="u")
    feed(project := make_project(), month, outliers)
    assert_counters_match(project, Reference(month, project.settings))


def test_forgetting_the_user_of_an_outlier_takes_nothing_from_others(month, make_project):
    feed(project := make_project(), month, stamped(month, now_ms(), user_id="gone"))
    assert forget(project, ["gone"]).impressions == 1
    assert_counters_match(project, Reference(month, project.settings), sample=3000)


def test_too_many_wrong_stamps_are_named_and_can_be_made_outliers(make_project, tmp_path):
    write_events(Market(9000, seed=4), path := tmp_path / "events.jsonl")
    events = read_events(path)
    wrong = stamped(events, *(now_ms() - second * 1000 for second in range(150)), user_id=None)
    project = make_project()
    ingest(project, [write_lines(tmp_path / "first.jsonl", events[:8000] + wrong)])
    ingest(project, [write_lines(tmp_path / "rest.jsonl", events[8000:])])
    assert any("input.max_outliers" in check.message for check in status(project)["checks"])
    rebuild(project := new_project(project.folder, {"input.max_outliers": 200}))
    assert_counters_match(project, Reference(events, project.settings))


def test_fall_in_traffic_with_no_gap_makes_no_outliers(make_project):
    quiet = spread("quiet", 6, 30, 24 * 5)
    feed(project := make_project(), spread("busy", 0, 6, 6 * 2000), quiet, spread("x", 200, 201, 2))
    assert project.manifest().newest_us == quiet[-1]["timestamp"] * 1000


@pytest.mark.parametrize("request_id", ["long", None])
@pytest.mark.parametrize("batch", [120, 7])
def test_one_request_that_repeats_positions_is_an_outlier_in_any_batches(
    make_project, request_id, batch
):
    usual, page = spread("usual", 0, 48, 6000), spread("x", 4800, 4800, 120, request_id=request_id)
    page = [
        each | {"ad_id": f"a{n}", "position": n % 4 + 1, "user_id": None}
        for n, each in enumerate(page)
    ]
    feed(project := make_project(), usual, *batched(page, batch, strict=False))
    assert project.manifest().event_counts.impressions == 6120
    assert project.manifest().newest_us == usual[-1]["timestamp"] * 1000
    rebuild(project)
    assert project.manifest().newest_us == usual[-1]["timestamp"] * 1000


def test_rows_stamped_by_the_day_are_not_taken_for_one_request(make_project):
    days = [spread(f"{day}-", 24 * day, 24 * day, 150) for day in (*range(60), 90)]
    feed(project := make_project(), [each for day in days for each in day])
    assert project.manifest().newest_us == days[-1][0]["timestamp"] * 1000


@pytest.mark.parametrize("cuts", [(), (21,), (1, 21)])
@pytest.mark.parametrize("earlier", [None, "old"])
def test_first_rows_after_a_pause_complete_each_other_in_any_batches(make_project, cuts, earlier):
    usual, later = spread("usual", 0, 5, 2000, advertiser_id=earlier), spread("later", 72, 73, 300)
    later[0] |= {"advertiser_id": "new"}
    feed(project := make_project(), usual, *(later[a:b] for a, b in pairwise((0, *cuts, 300))))
    assert_log_matches(project, reference := Reference(usual + later, project.settings))
    assert_counters_match(project, reference)


def test_time_that_goes_back_keeps_when_a_value_was_last_given(make_project):
    outlier, early = spread("x", 4800, 4801, 1), spread("early", 0, 2, 10, advertiser_id="right")
    others, late = spread("b", 0, 2, 500, ad_id="b"), spread("late", 1, 2, 1, advertiser_id="old")
    feed(project := make_project(), outlier, early, others, late, spread("bare", 3, 4, 1))
    assert logged_impressions(project)["advertiser_id"][-1] == "right"
