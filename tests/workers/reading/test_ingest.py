"""Logs as people have them, from the file to the counters."""

import gzip
import random

import numpy as np
import polars as pl
import pytest
from msgspec.structs import asdict

from clickloom_featurestore.counters.counting import IMPRESSION, Counters, Steps
from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.embedding.matrix import MatrixReader
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.storage.keys import hash_fields
from clickloom_featurestore.storage.store import EntryStore
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.dead_letters import write_dead_letters
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.lookup import lookup
from tests.conftest import clickloom, public_data, write_lines
from tests.infra.topics import kafka_settings, produce_lines
from tests.reference import Reference
from tests.verify import assert_counters_match, assert_log_matches, logged_impressions
from tests.workers.reading.samples import START_S, START_US, impression

SUMS = {"counters.half_life": "none"}


def event_counts(project):
    return {name: count for name, count in asdict(project.manifest().event_counts).items() if count}


def feature(project, name, **fields):
    features = OnlineReader(project).read({field: [text] for field, text in fields.items()})
    return features.values[features.names.index(name), 0]


def click(seconds, **fields):
    return {"type": "click", "timestamp": START_S + seconds} | fields


def test_open_bandit_gives_its_published_counts(make_project):
    project = make_project({"input.fields.ad_id": "item_id", "input.fields.clicked": "click"})
    ingest(project, [public_data("open-bandit/random_all.csv.gz")])
    assert event_counts(project) == {"impressions": 10_000, "clicks": 38}


def test_ranklens_in_metaranks_layout_gives_its_published_counts(make_project):
    project = make_project(SUMS | {"input.fields.advertiser_id": "fields.director"})
    ingest(project, [public_data("ranklens/metarank.jsonl.gz")], format="metarank")
    assert event_counts(project) == {"impressions": 235_200, "clicks": 46_125, "ads": 2512}
    assert [feature(project, f"ad_{n}", ad_id="68237") for n in ("impressions", "clicks")] == [
        378,
        63,
    ]
    logged = logged_impressions(project)
    assert logged.filter(position=1)["click_us"].count() == 2435
    assert (logged["request_id"].n_unique(), logged["title"].null_count()) == (9800, 693)


def test_ubi_gives_its_published_counts_from_a_file_and_from_a_topic(make_project, broker):
    path, topic = public_data("ubi/ubi_queries_events.ndjson.gz"), broker.create_topic(1)
    from_file, from_topic = make_project(), make_project(kafka_settings(broker, topic, topic))
    ingest(from_file, [path], format="ubi")
    produce_lines(
        broker, [(topic, line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    )
    clickloom(from_topic.folder, "worker", "--format", "ubi", "--until-caught-up")
    for project in (from_file, from_topic):
        counts = project.manifest().event_counts
        assert (counts.impressions, counts.clicks + counts.late_clicks) == (1999, 168)
        assert (counts.orphan_clicks, counts.duplicates) == (190 - 168, 287 - 190)
        assert len(logged_impressions(project).filter(position=1)) == 200


def test_impression_in_a_request_and_alone_counts_once_and_unmatched_clicks_are_orphans(
    make_project, tmp_path
):
    project = make_project(SUMS)
    clicks = [click(5, request_id="r", ad_id=ad) for ad in ("a1", "absent")]
    ingest(project, [write_lines(tmp_path / "1", [*clicks, click(5, impression_id="unknown")])])
    assert event_counts(project) == {"orphan_clicks": 3}
    page = {"type": "request", "request_id": "r", "timestamp": START_S, "ads": ["a1", "a2"]}
    ingest(project, [write_lines(tmp_path / "2", [page, impression(0, request_id="r")])])
    assert event_counts(project) == {
        "impressions": 2,
        "clicks": 1,
        "duplicates": 1,
        "orphan_clicks": 2,
    }
    assert feature(project, "ad_impressions", ad_id="a1") == 1


@pytest.mark.parametrize("write", [pl.DataFrame.write_ndjson, pl.DataFrame.write_csv])
def test_odd_keys_round_trip_and_never_collide(make_project, tmp_path, write):
    keys = [pair for x in " /;|,\0😀" for pair in ((f"a{x}b", "c"), ("a", f"b{x}c"))]
    keys += [("ab", "c"), ("a", "bc"), ("c", "ab"), ("a", "7"), ("a", "007"), ("a", "7\0")]
    shown = [key for times, key in enumerate(keys, 1) for _ in range(times)]
    rows = [impression(at, query=query, ad_id=ad) for at, (query, ad) in enumerate(shown)]
    write(pl.DataFrame(rows), tmp_path / "a")
    project = make_project(SUMS)
    ingest(project, [tmp_path / "a"])
    assert logged_impressions(project).select("query", "ad_id").rows() == shown
    counts = [feature(project, "query_ad_impressions", query=q, ad_id=ad) for q, ad in keys]
    assert counts == list(range(1, len(keys) + 1))


def test_timestamps_in_1970_and_2286_change_nothing_else(make_project, market_events, tmp_path):
    project, good = make_project(), market_events[:1500]
    wild = [good[700] | {"impression_id": t, "timestamp": t} for t in (0, 9_999_999_999)]
    ingest(project, [write_lines(tmp_path / "a", good[:700] + wild + good[700:])])
    reference = Reference(good, project.settings)
    assert project.manifest().event_counts.rejected == 2
    assert_log_matches(project, reference)
    assert_counters_match(project, reference)


def test_word_rare_in_every_run_gets_a_vector_and_wordless_queries_get_nulls(
    make_project, tmp_path
):
    project = make_project({"embedding.min_count": 4})
    for run in range(4):
        assert MatrixReader(project.matrix).neighbors("zebra", 1) == []
        queries = enumerate(["zebra", *["metal watch"] * 9], 10 * run)
        rows = [impression(at, query=q, title="steel watch", clicked=at % 2) for at, q in queries]
        ingest(project, [write_lines(tmp_path / "a", rows)])
    for query in ("zebra", "", "the of and", "qwzx"):
        found = lookup(project, {"query": query, "ad_id": "a1"}).features
        assert (found["cosine_title"] is None) == (query != "zebra")
        assert (found["sigmoid_sum"] is None) == (query != "zebra")


def test_bot_with_a_million_impressions_is_counted_exactly(make_project, tmp_path):
    page = {"user_id": "bot", "query": "q", "ads": list(range(1000))}
    pages = (page | {"request_id": at, "timestamp": START_S + at} for at in range(1000))
    project = make_project(SUMS)
    ingest(project, [write_lines(tmp_path / "a", pages)])
    assert feature(project, "user_impressions", user_id="bot") == 1_000_000
    assert feature(project, "user_ad_impressions", user_id="bot", ad_id="999") == 1000


def test_counter_past_two_to_the_24_still_counts_by_one(make_project, tmp_path):
    project, repeats = make_project(SUMS), 1 << 16
    ingest(project, [write_lines(tmp_path / "a", [impression(0)])])
    # Ingesting that many would take minutes, so the one logged row is applied again and again.
    layout = CounterLayout.of(project.settings, {"ad"})
    hashes = np.repeat(hash_fields(logged_impressions(project), layout.fields), repeats, axis=1)
    steps = Steps.of(IMPRESSION, np.full(repeats, START_US), np.zeros(repeats, np.uint8), hashes)
    with EntryStore(project.counters, project.settings.counters.memory.bytes) as entries:
        counters = Counters(layout, entries)
        for _ in range(2**24 // repeats):
            counters.run(steps, IMPRESSIONS, np.zeros(repeats, np.int64))
    for number in (1, 2):
        ingest(project, [write_lines(tmp_path / "a", [impression(number)])])
        assert feature(project, "ad_impressions", ad_id="a1") == 2**24 + 1 + number


@pytest.mark.parametrize("seed", range(3))
def test_any_order_format_and_split_into_runs_gives_the_reference(
    make_project, market_events, tmp_path, seed
):
    rng, project, events = random.Random(seed), make_project(), market_events[:1500]
    reference, paths = Reference(events, project.settings), []
    events = rng.sample(events, len(events))
    cuts = sorted(rng.sample(range(1, len(events)), 5))
    for start, stop in zip([0, *cuts], [*cuts, len(events)], strict=True):
        paths.append(tmp_path / f"part{start}")
        part = events[max(0, start - rng.choice([0, 20])) : stop]
        rows = [{k: str(v) if v is not None else v for k, v in event.items()} for event in part]
        write = rng.choice(["write_csv", "write_parquet", "write_json", "write_ndjson"])
        getattr(pl.DataFrame(rows, infer_schema_length=None), write)(paths[-1])
    while paths:
        ingest(project, [paths.pop() for _ in range(rng.randint(1, min(3, len(paths))))])
    assert_log_matches(project, reference)
    assert_counters_match(project, reference)


def test_unreadable_file_among_good_ones_changes_nothing(make_project, tmp_path):
    project, good = make_project(), write_lines(tmp_path / "good", [impression()])
    with pytest.raises(ClickloomError, match="Nothing was ingested"):
        ingest(project, [good, write_lines(tmp_path / "bad", [{"a": 1}])])
    assert event_counts(project) == {}
    assert ingest(project, [good]).added.impressions == 1


def test_rejected_rows_are_grouped_by_cause_and_count_once_when_replayed(make_project, tmp_path):
    project = make_project()
    rows = [f"{START_S},{position},a,,NULL\n" for position in (1, 1, "top", 2, 2, "top")]
    (tmp_path / "a").write_text("".join(["timestamp,position,ad_id,clicked,user_id\n", *rows]))
    assert ingest(project, [tmp_path / "a"]).rejected_by_cause == {"bad position": 2}
    write_dead_letters(project, tmp_path / "b")
    (tmp_path / "b").write_text((tmp_path / "b").read_text().replace("top", "1"))
    ingest(project, [tmp_path / "b", tmp_path / "a", tmp_path / "b"])
    assert event_counts(project) == {"impressions": 6, "rejected": 2}
    assert logged_impressions(project)["user_id"].count() == 0
