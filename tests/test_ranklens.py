"""The product on a real log: Metarank's RankLens (CC BY-SA 4.0)."""

import gzip

import polars as pl
import pytest
from feast import FeatureStore
from sklearn.metrics import roc_auc_score

from clickloom_workers.jobs.export import export
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.init import init_project
from clickloom_workers.training.job import train
from tests.conftest import new_project, public_data, read_events, wait_until, write_lines
from tests.infra.topics import kafka_settings, produce_lines
from tests.verify import logged_impressions

SETTINGS = {"counters.half_life": "none", "counters.memory": "128MiB"}
SPLIT_MS = 1636994605_000


@pytest.fixture(scope="module")
def events_file():
    return public_data("ranklens/events.jsonl.gz")


@pytest.fixture(scope="module")
def ingested(events_file, tmp_path_factory):
    project = init_project(new_project(tmp_path_factory.mktemp("ranklens"), SETTINGS).folder)
    ingest(project, [events_file])
    return project


def served(store, features, rows):
    return store.get_online_features(features=features, entity_rows=rows).to_dict()


def test_ingest_gives_the_published_counts(ingested):
    event_counts, logged = ingested.manifest().event_counts, logged_impressions(ingested)
    assert (event_counts.impressions, event_counts.clicks) == (235_200, 46_125)
    assert (event_counts.orphan_clicks, event_counts.duplicates, event_counts.rejected) == (0, 0, 0)
    assert logged["request_id"].n_unique() == 9_800
    assert logged.filter(position=1)["click_us"].count() == 2_435
    assert logged["title"].null_count() == 693


def test_feast_serves_counters_and_a_model_trained_beside_it(ingested):
    store, row = (
        FeatureStore(str(ingested.folder)),
        {"ad_id": "68237", "query": "sci-fi", "user_id": ""},
    )
    names = ["ad_stats:ad_impressions", "ad_stats:ad_clicks", "prediction:click_probability"]
    found = served(store, names, [row])
    assert [found[name.split(":")[1]] for name in names] == [[378], [63], [None]]
    assert train(ingested).published
    assert 0 < wait_until(lambda: served(store, names, [row])["click_probability"][0]) < 1


def test_model_fitted_before_the_split_ranks_the_rest(events_file, make_project, tmp_path):
    project, events = make_project(SETTINGS | {"train.positions": "all"}), read_events(events_file)
    early = {
        e["request_id"] for e in events if e["type"] == "request" and e["timestamp"] < SPLIT_MS
    }
    parts = {True: [], False: []}
    for event in events:
        parts[event["type"] == "ad" or event["request_id"] in early].append(event)
    ingest(project, [write_lines(tmp_path / "early.jsonl", parts[True])])
    assert train(project).published
    ingest(project, [write_lines(tmp_path / "late.jsonl", parts[False])])
    export(project, tmp_path / "rows.parquet", predict=True)
    rows = pl.read_parquet(tmp_path / "rows.parquet").filter(
        pl.col("timestamp").dt.epoch("ms") >= SPLIT_MS
    )
    assert roc_auc_score(rows["clicked"], rows["click_probability"]) >= 0.77


def test_worker_gives_the_same_counters_while_feast_watches_them_rise(
    ingested, events_file, broker, make_project, start
):
    topic = broker.create_topic(4)
    project = init_project(make_project(SETTINGS | kafka_settings(broker, topic, topic)).folder)
    lines, store = (
        gzip.decompress(events_file.read_bytes()).splitlines(),
        FeatureStore(str(project.folder)),
    )

    def watched():
        return served(store, ["ad_stats:ad_impressions"], [{"ad_id": "68237"}])["ad_impressions"][0]

    start(project.folder, "worker")
    seen, size = [0], len(lines) // 3 + 1
    for first in range(0, len(lines), size):
        produce_lines(broker, ((topic, line) for line in lines[first : first + size]))
        seen.append(wait_until(lambda: (now := watched() or 0) > seen[-1] and now))
    wait_until(lambda: project.manifest().event_counts == ingested.manifest().event_counts)
    rows = (
        logged_impressions(ingested)
        .select("user_id", "query", "ad_id")
        .sample(300, seed=0)
        .to_dicts()
    )
    views = [view for view in store.list_feature_views() if view.name.endswith("_stats")]
    names = [f"{view.name}:{feature.name}" for view in views for feature in view.features]
    expected = served(FeatureStore(str(ingested.folder)), names, rows)
    wait_until(
        lambda: served(store, names, rows) == {k: pytest.approx(v) for k, v in expected.items()}
    )
    assert watched() == 378
