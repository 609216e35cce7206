import json
import math
import shutil
from itertools import permutations

import polars as pl
import pytest
from msgspec.structs import asdict

from clickloom_featurestore.catalogue.changes import values_as_of
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import CATALOGUE
from clickloom_workers.events.messages import MessageDecoder
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.maintenance.rebuild import rebuild
from clickloom_workers.pipeline.pipeline import open_pipeline
from tests.conftest import new_project, write_lines
from tests.traffic import spread
from tests.verify import logged_impressions

START_MS = 1_772_359_200_000


def shown(seconds=0, **fields):
    stamp = START_MS + round(1000 * seconds)
    return {"type": "impression", "timestamp": stamp, "ad_id": "a", "position": 1} | fields


def click(seconds, **fields):
    return {"type": "click", "timestamp": START_MS + round(1000 * seconds)} | fields


def ad(seconds, **fields):
    return {"type": "ad", "timestamp": START_MS + round(1000 * seconds), "ad_id": "a"} | fields


def feed(project, *batches):
    """Each list of events is one commit."""
    decoder = MessageDecoder(project.settings)
    with project.writer_lock(), open_pipeline(project, 1000) as pipeline:
        for events in batches:
            pipeline.process(
                decoder.decode([json.dumps(each).encode() for each in events], str, None)
            )


def event_counts(project):
    return {name: count for name, count in asdict(project.manifest().event_counts).items() if count}


def feature(project, name, **fields):
    features = OnlineReader(project).read({field: [text] for field, text in fields.items()})
    return features.values[features.names.index(name), 0]


def named(story, number):
    """The story's events with ids of their own."""
    ids = ("impression_id", "request_id")
    return [
        event | {key: f"{event[key]}-{number}" for key in ids if key in event} for event in story
    ]


BY_ID, BY_PAIR = {"impression_id": "i"}, {"request_id": "r", "ad_id": "a"}
BY_BOTH = BY_ID | BY_PAIR
STORIES = {
    "click at the window's end": ([shown(**BY_ID), click(1800, **BY_ID)], {"clicks": 1}),
    "click past the window": ([shown(**BY_ID), click(1800.001, **BY_ID)], {"late_clicks": 1}),
    "click stamped a little early": ([shown(**BY_ID), click(-2, **BY_ID)], {"clicks": 1}),
    "click stamped far too early": ([shown(**BY_ID), click(-9000, **BY_ID)], {"late_clicks": 1}),
    "click on an ad not shown": (
        [shown(**BY_PAIR), click(5, request_id="r", ad_id="b")],
        {"orphan_clicks": 1},
    ),
    "repeats": (
        [shown(**BY_ID), shown(**BY_ID), click(5, **BY_ID), click(9, **BY_ID)],
        {"clicks": 1, "duplicates": 2},
    ),
    "a late click beside a good one": (
        [shown(**BY_ID), click(5, **BY_ID), click(5000, **BY_ID), click(6000, **BY_ID)],
        {"clicks": 1, "duplicates": 2},
    ),
    "clicks by either name": (
        [shown(**BY_BOTH), click(5, **BY_ID), click(6, **BY_PAIR)],
        {"clicks": 1, "duplicates": 1},
    ),
    "a click with both names": ([shown(**BY_PAIR), click(5, **BY_BOTH)], {"clicks": 1}),
    "on a page and alone": (
        [shown(**BY_PAIR), shown(**BY_BOTH), click(5, **BY_ID)],
        {"clicks": 1, "duplicates": 1},
    ),
}


@pytest.mark.parametrize("name", STORIES)
def test_every_order_of_arrival_gives_the_same_outcome(make_project, name):
    story, outcome = STORIES[name]
    orders = [named(order, number) for number, order in enumerate(permutations(story))]
    project = make_project({"counters.half_life": "none"})
    for step in zip(*orders, strict=True):  # a restart after each step
        feed(project, step)
    expected = {key: count * len(orders) for key, count in ({"impressions": 1} | outcome).items()}
    assert event_counts(project) == expected
    assert logged_impressions(project)["click_us"].count() == expected.get("clicks", 0)
    assert feature(project, "ad_clicks", ad_id="a") == expected.get("clicks", 0)
    assert feature(project, "ad_impressions", ad_id="a") == len(orders)


def test_one_ad_twice_on_a_page_with_two_ids_counts_twice(make_project):
    project = make_project()
    second = BY_BOTH | {"impression_id": "j"}
    feed(project, [shown(**BY_BOTH), shown(**second, position=2), click(5, **second)])
    assert event_counts(project) == {"impressions": 2, "clicks": 1}
    assert logged_impressions(project)["click_us"].is_null().to_list() == [True, False]


def test_click_in_a_later_file_changes_the_label(make_project, tmp_path):
    project = make_project()
    ingest(project, [write_lines(tmp_path / "1", [shown(**BY_ID), shown(9e5, impression_id="j")])])
    ingest(project, [write_lines(tmp_path / "2", [click(60, **BY_ID)])])
    assert logged_impressions(project)["click_us"].to_list() == [(START_MS + 60_000) * 1000, None]


def test_catalogue_fills_each_field_from_its_newest_earlier_entry(make_project):
    project = make_project()
    feed(
        project,
        [ad(0, title="old", advertiser_id="v1"), shown(10, impression_id="1")],
        [shown(20, impression_id="2", title="new"), ad(40, advertiser_id="v2")],
        [ad(5, title="stale"), shown(50, impression_id="3")],
        [shown(30, impression_id="late")],
    )
    assert logged_impressions(project).select("title", "advertiser_id").rows() == [
        ("old", "v1"),
        ("new", "v1"),
        ("new", "v2"),
        ("new", "v1"),
    ]
    assert feature(project, "advertiser_impressions", ad_id="a") == pytest.approx(1)


def test_profile_fills_lookups_and_never_impressions(make_project):
    project = make_project({"counters.half_life": "none"})
    first = shown(impression_id="1", user_id="u", age=34, gender="f")
    feed(project, [first], [shown(5, impression_id="2", user_id="u")])
    assert feature(project, "demographic_impressions", user_id="u") == 1


def test_anonymous_users_share_no_counter(make_project):
    project = make_project()
    feed(project, [shown(impression_id="1", user_id=""), shown(impression_id="2")])
    assert math.isnan(feature(project, "user_impressions", user_id="", ad_id="a"))


def test_queries_are_one_key_whatever_their_case_width_and_spacing(make_project):
    project = make_project()
    queries = ["Metal  Watch", " \uff4detal watch", "METAL\twatch"]
    feed(project, [shown(impression_id=query, query=query) for query in queries])
    assert feature(project, "query_impressions", query="metal WATCH ") == pytest.approx(3)


def test_key_decayed_below_the_floor_reads_as_null(make_project):
    project = make_project({"counters.half_life": "1m"})
    feed(project, [shown(impression_id="1"), shown(540, impression_id="2", ad_id="b")])
    assert feature(project, "ad_impressions", ad_id="a") == pytest.approx(2**-9)
    feed(project, [shown(660, impression_id="3", ad_id="b")])
    assert math.isnan(feature(project, "ad_impressions", ad_id="a"))


def test_row_older_than_the_matrix_gets_no_similarity(make_project, market_file, market_events):
    project = make_project()
    ingest(project, [market_file])
    last = next(event for event in reversed(market_events) if event["type"] == "impression")
    newer = {"impression_id": "new", "request_id": "new", "timestamp": "2026-12-01T00:00:00Z"}
    older = {
        "impression_id": "old",
        "request_id": "old",
        "timestamp": market_events[0]["timestamp"],
    }
    feed(project, [last | older, last | newer])
    assert logged_impressions(project)["cosine_title"].tail(2).is_null().to_list() == [True, False]


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_entry_stamped_later_fills_nothing_whichever_comes_first(make_project, order):
    project = make_project()
    feed(project, *[[shown(impression_id="1")], [ad(86_400, advertiser_id="v")]][order])
    assert logged_impressions(project)["advertiser_id"].to_list() == [None]


def test_older_file_that_repeats_the_catalogue_adds_one_change(make_project):
    project = make_project()
    for day in (86_400, 0):
        feed(project, [shown(day + n, impression_id=f"{day + n}", title="t") for n in range(50)])
    assert project.manifest().table("catalogue").stop == 2


def advertiser_at(project, seconds):
    asked = pl.DataFrame({"time_us": [(START_MS + 1000 * seconds) * 1000], "ad_id": "a"})
    with open_log(project.log) as log:
        return values_as_of(log.scan(CATALOGUE), asked.with_columns(field=pl.lit("advertiser_id")))[
            0
        ]


@pytest.mark.parametrize("then", [[], [shown(40, impression_id="40", advertiser_id="v3")]])
def test_late_change_gives_way_to_a_later_sighting_in_history_as_online(make_project, then):
    project = make_project({"counters.half_life": "none"})
    sightings = [(10, "v1"), (30, "v1"), (20, "v2")]
    *early, late = ([shown(at, impression_id=f"{at}", advertiser_id=v)] for at, v in sightings)
    feed(project, *early, late + then)
    assert [advertiser_at(project, seconds) for seconds in (15, 25, 35)] == ["v1", "v2", "v1"]
    assert feature(project, "advertiser_impressions", ad_id="a") == (1 if then else 2)


def undated(advertiser):
    return {"type": "ad", "ad_id": "a", "advertiser_id": advertiser}


def test_undated_record_that_is_read_again_undoes_no_dated_change(make_project):
    project = make_project({"counters.half_life": "none"})
    first = [undated("v1"), shown(10, impression_id="1")], [undated("v2")]
    feed(project, *first, [ad(20, advertiser_id="v3")], *first, [shown(30, impression_id="2")])
    assert logged_impressions(project)["advertiser_id"].to_list() == ["v1", "v3"]


@pytest.mark.parametrize("together", [False, True])
def test_undated_change_holds_from_its_arrival(make_project, together):
    project = make_project({"counters.half_life": "none"})
    events = [undated("v1"), *(shown(at, impression_id=f"{at}") for at in (10, 20))]
    events += [undated("v2"), shown(30, impression_id="30"), undated("v2")]
    feed(project, *([events] if together else [[event] for event in events]))
    assert logged_impressions(project)["advertiser_id"].to_list() == ["v1", "v1", "v2"]
    assert [advertiser_at(project, seconds) for seconds in (5, 20, 21)] == ["v1", "v1", "v2"]
    assert feature(project, "advertiser_impressions", ad_id="a") == 1


@pytest.mark.parametrize(("repeated", "expected"), [("v1", "v1"), (None, "v2")])
def test_rebuilt_catalogue_knows_when_a_value_was_last_given(make_project, repeated, expected):
    project = make_project()
    first = shown(10, impression_id="10", advertiser_id="v1")
    feed(project, [first, shown(30, impression_id="30", advertiser_id=repeated)])
    shutil.rmtree(project.catalogue)
    rebuild(project)
    feed(project, [ad(20, advertiser_id="v2")], [shown(40, impression_id="40")])
    assert logged_impressions(project)["advertiser_id"][-1] == expected


@pytest.mark.parametrize("together", [False, True])
def test_undated_change_does_not_wait_for_an_outlier_that_came_first(make_project, together):
    project, rows = make_project({"counters.half_life": "none"}), spread("usual", 10, 15, 500)
    ads, outlier = [undated("v1"), undated("v2")], spread("x", 4800, 4801, 1, ad_id="z")
    feed(project, outlier, *([ads + rows] if together else [ads, rows]))
    assert set(logged_impressions(project)["advertiser_id"][1:]) == {"v2"}
    assert feature(project, "advertiser_impressions", ad_id="a") == 500
    feed(project, [ad(86_400, advertiser_id="v3")])
    assert [advertiser_at(project, seconds) for seconds in (0, 300 * 86_400)] == ["v2", "v3"]


@pytest.mark.parametrize("is_lost", [False, True])
def test_rebuild_that_takes_the_time_back_redates_undated_changes(make_project, is_lost):
    project = make_project({"input.max_gap": "none"})
    rows = [undated("v1"), *spread("usual", 10, 15, 500), *spread("x", 4800, 4801, 1, ad_id="z")]
    feed(project, rows, [undated("v2")], [ad(60, advertiser_id="v0")])
    if is_lost:
        shutil.rmtree(project.catalogue)
    rebuild(project := new_project(project.folder))
    assert [advertiser_at(project, 3600 * hours) for hours in (4, 6)] == ["v0", "v2"]
    feed(project, [shown(7 * 3600, impression_id="1"), ad(8 * 3600, advertiser_id="v3")])
    assert logged_impressions(project)["advertiser_id"][-1] == "v2"
    assert advertiser_at(project, 300 * 86_400) == "v3"
