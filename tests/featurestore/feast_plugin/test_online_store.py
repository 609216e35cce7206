import asyncio
import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from feast import FeatureService, FeatureStore, metrics
from feast.infra.online_stores.online_store import OnlineStore
from feast.protos.feast.serving.ServingService_pb2 import FieldStatus
from feast.protos.feast.types.Value_pb2 import RepeatedValue, Value
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.storage import reader as entry_reader
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.pipeline.pipeline import open_pipeline
from tests.conftest import write_lines
from tests.trained import impression, keys_of

COUNT = ["ad_stats:ad_impressions"]
PROBABILITY = ["prediction:click_probability"]


def through_online_read(store, features, rows, full_names=False, versions=False):
    """What Feast would do if the store did not override it."""
    request = store.config, features, rows, store.registry, store.project, full_names, versions
    return OnlineStore.get_online_features(store.provider.online_store, *request)


def assert_same_response(fast, stock):
    assert fast.proto == stock.proto
    for times in (False, True):
        assert repr(fast.to_dict(times)) == repr(stock.to_dict(times))  # order and types too
    assert fast.to_arrow(True) == stock.to_arrow(True)
    pd.testing.assert_frame_equal(fast.to_df(), stock.to_df())


@pytest.fixture(scope="session")
def refs(store):
    return [
        f"{v.name}:{feature.name}" for v in store.list_feature_views() for feature in v.features
    ]


@settings(max_examples=30, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_the_fast_path_equals_the_online_read_path(store, service, refs, shown, data):
    def key(name):
        seen = st.sampled_from([row.get(name) or "" for row in shown[-60:]])
        return st.one_of(seen, seen, seen.map(" {} ".format), st.text(max_size=6))

    texts = {"query_text": key("query"), "title": key("title"), "description": key("description")}
    logged = st.sampled_from(keys_of(shown[-60:]))
    made_up = st.fixed_dictionaries({name: key(name) for name in ("user_id", "query", "ad_id")})
    row = st.builds(dict.__or__, logged | made_up, st.fixed_dictionaries(texts))
    rows = data.draw(st.lists(row, min_size=1, max_size=5))
    features = data.draw(
        st.just(service) | st.lists(st.sampled_from(refs), min_size=1, unique=True)
    )
    if numbered := data.draw(st.sampled_from([None, None, "user_id", "title"])):
        rows = [row | {numbered: number} for number, row in enumerate(rows)]
    if data.draw(st.booleans()):
        rows = {name: [row[name] for row in rows] for name in rows[0]} | {"other": [1] * len(rows)}
    options = data.draw(st.tuples(st.booleans(), st.sampled_from([False, False, True])))
    stock = through_online_read(store, features, rows, *options)
    assert_same_response(store.get_online_features(features, rows, *options), stock)
    later = store.get_online_features_async(features, rows, *options)
    assert asyncio.run(later).proto == stock.proto


def test_the_service_gives_the_readers_values(store, service, trained, shown):
    rows = keys_of(shown[-30:])
    found = store.get_online_features(service, rows).to_dict()
    reader = OnlineReader(trained)
    features = reader.read({key: [row[key] for row in rows] for key in rows[0]})
    served = np.array([found[name] for name in features.names], np.float64)
    np.testing.assert_array_equal(served, features.values)
    current = reader.model.current()
    version, model = current.version, current.model
    assert found["click_probability"] == model.predict(features.for_model()).tolist()
    assert found["model_version"] == [version] * 30 and type(found["model_version"][0]) is int


def test_each_view_alone_needs_only_its_keys_and_gives_the_same_values(store, service, shown):
    rows = keys_of(shown[-10:])
    together = store.get_online_features(service, rows).to_dict()
    for projection in service.feature_view_projections:
        keys = store.get_feature_view(projection.name).join_keys
        features = [f"{projection.name}:{feature.name}" for feature in projection.features]
        alone = store.get_online_features(features, {key: together[key] for key in keys}).to_dict()
        assert alone == {name: together[name] for name in alone}


def test_a_counter_view_opens_neither_matrix_nor_model(copied, shown):
    for path in [*copied.glob("state/matrix/*.snapshot"), *copied.glob("state/models/*/*")]:
        path.write_bytes(b"damaged")
    store, rows = FeatureStore(str(copied)), keys_of(shown[-1:])
    assert store.get_online_features(COUNT, rows).to_dict()["ad_impressions"][0] > 0
    with pytest.raises(ClickloomError, match=r"\.snapshot is damaged"):
        store.get_online_features(["similarity:cosine_sum"], rows)


def test_ids_are_text_and_an_unseen_key_is_not_found(store_of):
    _, store = store_of(
        [impression(0, ad_id=7), impression(9, ad_id="7"), impression(5, ad_id="007")]
    )
    found = store.get_online_features(COUNT, {"ad_id": [7, "7", np.int64(7), 7.0, "007", "8"]})
    assert found.to_dict()["ad_impressions"] == [2.0, 2.0, 2.0, 2.0, 1.0, None]
    assert found.proto.results[1].statuses == [FieldStatus.PRESENT] * 5 + [FieldStatus.NOT_FOUND]
    assert found.to_dict(True)["ad_impressions__ts"] == [1772359209] * 5 + [0]
    for ads in ([7], RepeatedValue(val=[Value(string_val="7")])):
        assert store.get_online_features(COUNT, {"ad_id": ads}).to_dict() == {
            "ad_id": ["7"],
            "ad_impressions": [2.0],
        }


@pytest.mark.parametrize(
    ("features", "rows"),
    [
        (COUNT, [{"query": "q"}]),
        (COUNT, [{"ad_id": "a"}, {"ad_id": None}]),
        (COUNT, [{"ad_id": "a"}, {"query": "q"}]),
        (COUNT, [{"ad_id": "a"}, {"ad_id": "a", "query": "q"}]),
        (COUNT, [{"ad_id": "a", "query": "q"}, {"ad_id": "a"}]),
        (COUNT, {"ad_id": ["a"], "query": ["q", "r"]}),
        (COUNT, {"ad_id": []}),
        (COUNT, []),
        (COUNT * 2, [{"ad_id": "a"}]),
        ([], [{"ad_id": "a"}]),
        (["ad_stats:nothing"], [{"ad_id": "a"}]),
        (["nothing:ad_coec"], [{"ad_id": "a"}]),
    ],
)
def test_a_bad_request_raises_what_stock_feast_does(store, features, rows):
    with pytest.raises(Exception) as stock:
        through_online_read(store, features, rows)
    with pytest.raises(stock.type):
        store.get_online_features(features, rows)


def test_context_fields_reach_the_prediction_and_their_families(store, shown, store_of):
    rows = keys_of(shown[-40:])
    mobile, desktop = (
        store.get_online_features(PROBABILITY, [row | {"device": device} for row in rows]).to_dict()
        for device in ("mobile", "desktop")
    )
    assert mobile["click_probability"] != desktop["click_probability"]
    events = [impression(n, ad_id="a", user_id="u", geo=geo) for n, geo in enumerate("xxy")]
    _, own = store_of(events, {"counters.families.geo": ["geo"]})
    found = own.get_online_features(
        ["geo_stats:geo_impressions"], {"user_id": ["u", "u", ""], "geo": [None, "x", "y"]}
    )
    assert found.to_dict()["geo_impressions"] == [1.0, 2.0, 1.0]


def test_text_similarity_scores_an_ad_never_seen_as_it_would_a_known_one(store, shown):
    known = next(row for row in reversed(shown) if row.get("description"))
    texts = {"query_text": known["query"], "title": known["title"], "description": None}
    features = ["similarity:cosine_title", "text_similarity:text_cosine_title"]
    row = {"query": known["query"], "ad_id": known["ad_id"]} | texts
    rows = [row, row | {"ad_id": "never seen"}, row | {"title": "zzzz"}]
    found = store.get_online_features([*features, "text_similarity:text_cosine_description"], rows)
    cosine = found.to_dict()["cosine_title"][0]
    assert cosine is not None
    assert found.to_dict()["cosine_title"] == [cosine, None, cosine]
    assert found.to_dict()["text_cosine_title"] == [cosine, cosine, None]
    assert found.to_dict()["text_cosine_description"] == [None] * 3


def test_a_view_can_be_asked_twice_under_other_names_and_keys(store_of):
    _, store = store_of([impression(n, ad_id=ad) for n, ad in enumerate("aab")])
    view = store.get_feature_view("ad_stats")[["ad_impressions"]]
    rival = view.with_name("rival").with_join_key_map({"ad_id": "rival_id"})
    store.apply([FeatureService(name="pair", features=[view.with_name("own"), rival])])
    request = store.get_feature_service("pair"), [{"ad_id": "a", "rival_id": "b"}], True
    found = store.get_online_features(*request)
    assert found.to_dict()["own__ad_impressions"] == [2.0]
    assert found.to_dict()["rival__ad_impressions"] == [1.0]
    assert_same_response(found, through_online_read(store, *request))


def test_a_changed_service_is_planned_again(store_of):
    _, store = store_of([impression(0, ad_id="a")])
    for name in ("ad_clicks", "ad_impressions"):
        view = store.get_feature_view("ad_stats")[[name]]
        store.apply([FeatureService(name="own", features=[view])])
        found = store.get_online_features(store.get_feature_service("own"), [{"ad_id": "a"}])
        assert list(found.to_dict()) == ["ad_id", name]


def test_one_store_follows_the_writer_from_before_the_first_event(store_of):
    project, store = store_of([])
    service = store.get_feature_service("click_features")

    def count():
        rows = [{"ad_id": "a", "query": "q", "user_id": ""}]
        found = store.get_online_features(service, rows).to_dict()
        assert found["click_probability"] == found["model_version"] == [None]
        return found["ad_impressions"][0]

    assert count() is None
    for number in (1, 2):
        events = [impression(number, ad_id="a", title="t")]
        ingest(project, [write_lines(project.folder / f"{number}.jsonl", events)])
        assert count() == number
        with project.writer_lock(), open_pipeline(project):
            assert count() == number


def test_threads_and_forked_children_get_the_values_of_one_thread(trained, service, shown):
    pages = [keys_of(shown[start : start + 20]) for start in range(0, 4000, 100)]
    alone = FeatureStore(str(trained.folder))
    expected = [alone.get_online_features(service, page).to_dict() for page in pages]
    store = FeatureStore(str(trained.folder))

    def ask(page):
        return store.get_online_features(service, page).to_dict()

    def child():
        assert list(map(ask, pages)) == expected

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(ask, pages[:20] * 5)) == expected[:20] * 5
    children = [multiprocessing.get_context("fork").Process(target=child) for _ in range(2)]
    for process in children:
        process.start()
    for process in children:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in children] == [0, 0]


def test_a_child_forked_while_a_thread_loads_the_model_still_gets_one(trained):
    reader = OnlineReader(trained)

    def child():
        assert reader.model.current().version == 1

    process = multiprocessing.get_context("fork").Process(target=child)
    with reader.model._lock:
        process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_a_reader_of_state_that_was_replaced_by_hand_refuses_to_go_on(store_of, monkeypatch):
    monkeypatch.setattr(entry_reader, "_CHECK_EVERY_SECONDS", 0)
    project, store = store_of([impression(1, ad_id="a")])
    request = COUNT, [{"ad_id": "a"}]
    assert store.get_online_features(*request).to_dict()["ad_impressions"] == [1]
    shutil.copytree(project.state.rename(project.folder / "old"), project.state)
    ingest(project, [write_lines(project.folder / "more.jsonl", [impression(2, ad_id="a")])])
    with pytest.raises(ClickloomError, match="restart the process"):
        store.get_online_features(*request)
    restarted = FeatureStore(str(project.folder))
    assert restarted.get_online_features(*request).to_dict()["ad_impressions"] == [2]


def test_feasts_metrics_count_the_statuses(store, shown, monkeypatch):
    calls = []
    monkeypatch.setattr(metrics._config, "online_features", True)
    monkeypatch.setattr(metrics, "track_feature_statuses", lambda *call: calls.append(call))
    request = [*COUNT, "ad_stats:ad_coec"], {"ad_id": [shown[-1]["ad_id"], "x", "y"]}
    store.get_online_features(*request)
    through_online_read(store, *request)
    assert calls == [("ad_stats", 2, 4, 0)] * 2


def test_writing_to_our_views_is_refused(store):
    names = [feature.name for feature in store.get_feature_view("ad_stats").features]
    row = {"ad_id": "a", "event_timestamp": pd.Timestamp.now("UTC")} | dict.fromkeys(names, 1.0)
    with pytest.raises(ClickloomError, match="computed from events"):
        store.write_to_online_store("ad_stats", pd.DataFrame([row]))


@pytest.mark.filterwarnings("ignore:Using entity name")
def test_an_entitys_name_stands_for_its_join_key(store_of):
    _, store = store_of([impression(0, ad_id="a", query="q")])
    request = ["query_ad_stats:query_ad_impressions"], [{"clickloom_ad_id": "a", "query": "q"}]
    found = store.get_online_features(*request)
    assert found.to_dict() == {"ad_id": ["a"], "query": ["q"], "query_ad_impressions": [1]}
    assert_same_response(found, through_online_read(store, *request))


def test_a_bytes_key_is_read_as_text_or_as_digits(store_of):
    _, store = store_of([impression(0, ad_id="é"), impression(0, impression_id="b", ad_id="ff")])
    found = store.get_online_features(COUNT, {"ad_id": ["é".encode(), "é"]}).to_dict()
    assert found == {"ad_id": ["é", "é"], "ad_impressions": [1, 1]}
    found = store.get_online_features(COUNT, {"ad_id": [Value(bytes_val="é".encode())]})
    assert found.to_dict()["ad_impressions"] == [1]
    found = store.get_online_features(COUNT, {"ad_id": [b"a", b"\xff"]}).to_dict()
    assert found["ad_impressions"] == [None, 1]
