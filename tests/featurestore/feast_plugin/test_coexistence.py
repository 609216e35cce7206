"""A team's own repo, in a folder of its own, with clickloom's views beside its own."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
from feast import (
    Entity,
    FeatureService,
    FeatureStore,
    FeatureView,
    Field,
    FileSource,
    RequestSource,
    ValueType,
)
from feast.data_format import ParquetFormat
from feast.on_demand_feature_view import on_demand_feature_view
from feast.types import Float64, Int64

from clickloom_featurestore.feast_plugin.store_config import with_inner
from clickloom_featurestore.feast_plugin.views import definitions
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.ingest import ingest
from tests.conftest import write_lines
from tests.featurestore.feast_plugin.test_offline_store import START, assert_close, at
from tests.featurestore.feast_plugin.test_online_store import (
    assert_same_response,
    through_online_read,
)
from tests.trained import impression, keys_of

ONLINE = "clickloom_featurestore.feast_plugin.online_store.ClickloomOnlineStore"
OFFLINE = "clickloom_featurestore.feast_plugin.offline_store.ClickloomOfflineStore"
MIXED = ["budgets:budget", "ad_stats:ad_clicks", "paced:pace", "scaled:scaled", "users:visits"]
LATER = datetime(2026, 6, 1, tzinfo=UTC)


def open_repo(folder, **stores):
    folder.mkdir(exist_ok=True)
    config = {"project": "team", "registry": "registry.db", "entity_key_serialization_version": 3}
    (folder / "feature_store.yaml").write_text(json.dumps(config | stores))
    return FeatureStore(str(folder))


def own_view(folder, name, key, kind, rows):
    rows.to_parquet(folder / f"{name}.parquet")
    path = str(folder / f"{name}.parquet")
    source = FileSource(path=path, timestamp_field="event_timestamp", file_format=ParquetFormat())
    entity = Entity(name=key.removesuffix("_id"), join_keys=[key], value_type=kind)
    schema = [Field(name=rows.columns[1], dtype=Int64)]
    return entity, FeatureView(name=name, entities=[entity], schema=schema, source=source)


@pytest.fixture
def team(store_of, tmp_path):
    def make(online, offline="file"):
        events = [impression(n, ad_id=ad, user_id=1) for n, ad in enumerate("aab")]
        project, _ = store_of(events)
        folder, place = tmp_path / "team", {"folder": f"../{project.folder.name}"}
        store = open_repo(
            folder,
            online_store={"type": ONLINE, "inner": online} | place,
            offline_store={"type": OFFLINE, "inner": {"type": offline}} | place,
        )
        ours = definitions(project.folder)
        budgets = at(0, 0, 20, ad_id=list("aba"), budget=[10, 30, 50])
        ad, budgets = own_view(folder, "budgets", "ad_id", ValueType.STRING, budgets)
        users = own_view(
            folder, "users", "user_id", ValueType.INT64, at(0, user_id=[1], visits=[4])
        )
        request = RequestSource(name="asked", schema=[Field(name="factor", dtype=Float64)])

        @on_demand_feature_view(
            sources=[ours["ad_stats"], budgets], schema=[Field(name="pace", dtype=Float64)]
        )
        def paced(inputs: pd.DataFrame) -> pd.DataFrame:
            return pd.DataFrame({"pace": inputs["budget"] / inputs["ad_impressions"]})

        @on_demand_feature_view(
            sources=[ours["user_stats"], request],
            schema=[Field(name="scaled", dtype=Float64)],
            mode="python",
        )
        def scaled(inputs: dict) -> dict:
            pairs = zip(inputs["user_impressions"], inputs["factor"], strict=True)
            return {"scaled": [(count or 0.0) * factor for count, factor in pairs]}

        store.apply([*ours.values(), ad, budgets, *users, paced, scaled])
        return project, store

    return make


@pytest.fixture(params=["sqlite", "redis"])
def inner(request):
    if request.param == "sqlite":
        return {"type": "sqlite", "path": "online.db"}
    return {"type": "redis", "connection_string": request.getfixturevalue("redis_address")}


def test_one_request_mixes_our_views_with_stored_and_on_demand_ones(team, inner):
    project, store = team(inner)
    store.materialize(START - timedelta(1), LATER)  # every view: ours need nothing
    rows = {"ad_id": ["a", "b", "a"], "user_id": [1, 2, 1], "factor": [2.0, 3.0, 4.0]}
    expected = {"ad_id": rows["ad_id"], "user_id": [1, 2, 1], "budget": [50, 30, 50]}
    expected |= {"ad_clicks": [0, 0, 0], "visits": [4, None, 4], "pace": [25, 30, 25]}
    assert store.get_online_features(MIXED, rows).to_dict() == expected | {"scaled": [6, 0, 12]}
    only_theirs = ["budgets:budget"]
    assert store.get_online_features(only_theirs, rows).to_dict()["budget"] == [50, 30, 50]
    requests = [
        (features, rows, full) for features in (MIXED, only_theirs) for full in (False, True)
    ]

    async def ask_all():
        await store.initialize()
        responses = [await store.get_online_features_async(*request) for request in requests]
        await store.close()
        return responses

    for request, later in zip(requests, asyncio.run(ask_all()), strict=True):
        found = store.get_online_features(*request)
        assert_same_response(found, through_online_read(store, *request))
        assert later.proto == found.proto
    before = sorted(project.state.rglob("*"))
    store.teardown()
    assert sorted(project.state.rglob("*")) == before


def test_their_views_are_served_where_our_folder_is_missing(team, tmp_path):
    project, store = team({"type": "sqlite", "path": "online.db"})
    store.write_to_online_store("budgets", at(0, ad_id=["c"], budget=[7]))
    project.folder.rename(tmp_path / "gone")
    found = FeatureStore(str(store.repo_path)).get_online_features(
        ["budgets:budget"], {"ad_id": ["c"]}
    )
    assert found.to_dict()["budget"] == [7]


@pytest.mark.parametrize("offline", ["file", "duckdb"])
def test_one_retrieval_mixes_them_and_keeps_every_row(team, offline):
    _, store = team({"type": "sqlite", "path": "online.db"}, offline)
    rows = at(30, 10, 30, 30, 30, ad_id=list("aabaz"), user_id=[1, 1, 1, 2, 1], factor=[1.0] * 5)
    found = store.get_historical_features(rows, MIXED).to_df()
    pd.testing.assert_frame_equal(found[rows.columns], rows)
    expected = {"budget": [50, 10, 30, 50, None], "pace": [25, 5, 30, 25, None]}
    expected |= {"visits": [4, 4, 4, None, 4], "scaled": [3, 3, 3, 0, 3]}
    assert_close(found, expected, expected)
    alone = store.get_historical_features(rows[1:2], ["budgets:budget"]).to_df()
    assert alone["budget"].tolist() == [10]


@pytest.fixture
def on_redis(redis_address, tmp_path):
    def make(project, **more):
        store = open_repo(
            tmp_path / "stock",
            online_store={"type": "redis", "connection_string": redis_address},
            offline_store={"type": OFFLINE, "folder": str(project.folder)},
            **more,
        )
        store.apply(list(definitions(project.folder).values()))
        return store

    return make


def test_counters_materialized_into_stock_redis_equal_the_live_ones(
    on_redis, trained, store, shown
):
    stock, views = on_redis(trained), ["query_ad_stats", "advertiser_stats", "demographic_stats"]
    stock.materialize(START - timedelta(1), LATER, views)
    refs = [f"{view}:{f.name}" for view in views for f in store.get_feature_view(view).features]
    rows = keys_of(shown[::40])
    found, live = (each.get_online_features(refs, rows).to_dict() for each in (stock, store))
    assert_close(found, live, [ref.split(":")[1] for ref in refs])
    assert None not in found["query_ad_impressions"]


@pytest.mark.parametrize("pull_latest", [False, True])
def test_materializing_writes_raw_keys_and_refreshes_idle_ones(on_redis, store_of, pull_latest):
    project, _ = store_of(
        [
            impression(0, ad_id="a", advertiser_id="v", query="Metal  Watch"),
            impression(20, ad_id="b", advertiser_id="v", query="metal watch"),
        ]
    )
    stock = on_redis(project, materialization={"pull_latest_features": pull_latest})
    refs = ["query_stats:query_impressions", "advertiser_stats:advertiser_impressions"]
    rows = {"query": ["Metal  Watch", "metal watch"], "ad_id": ["a", "b"]}
    stock.materialize(START - timedelta(1), START + timedelta(seconds=10))
    found = stock.get_online_features(refs, rows).to_dict()
    assert (found["query_impressions"], found["advertiser_impressions"]) == ([1, 1], [1, None])
    stock.materialize_incremental(LATER, ["query_stats", "advertiser_stats"])
    found = stock.get_online_features(refs, rows).to_dict()
    assert (found["query_impressions"], found["advertiser_impressions"]) == ([2, 2], [2, 2])


def test_latest_rows_can_be_pulled_by_position_as_feasts_offline_server_does(team):
    _, store = team({"type": "sqlite", "path": "online.db"})
    stock = with_inner(store.config, "online")  # or our views, being live, give no rows
    for view, name, total in (("budgets", "budget", 80), ("ad_stats", "ad_impressions", 3)):
        source = store.get_feature_view(view).batch_source
        request = stock, source, ["ad_id"], [name], "event_timestamp", None, START, LATER
        job = store.provider.offline_store.pull_latest_from_table_or_query(*request)
        assert job.to_df()[name].sum() == total


@pytest.mark.filterwarnings("ignore:Using entity name")
def test_the_name_of_their_entity_stands_for_the_key_of_our_views_too(team):
    _, store = team({"type": "sqlite", "path": "online.db"})
    store.materialize(START - timedelta(1), LATER)
    features = ["budgets:budget", "ad_stats:ad_impressions"]
    for row in ({"ad": "a"}, {"ad_id": b"a"}):
        found = store.get_online_features(features, [row]).to_dict()
        assert found == {"ad_id": ["a"], "budget": [50], "ad_impressions": [2]}


def test_naive_times_that_our_views_and_theirs_would_read_differently_are_refused(
    team, monkeypatch
):
    _, store = team({"type": "sqlite", "path": "online.db"})
    monkeypatch.setenv("CLICKLOOM_INPUT__TIME_ZONE", "Europe/Paris")
    rows, features = at(10, ad_id=["a"]), ["budgets:budget", "ad_stats:ad_impressions"]
    assert store.get_historical_features(rows, features).to_df()["budget"].tolist() == [10]
    rows["event_timestamp"] = rows["event_timestamp"].dt.tz_localize(None)
    assert store.get_historical_features(rows, features[:1]).to_df()["budget"].tolist() == [10]
    with pytest.raises(ClickloomError, match=r"Europe/Paris .* budgets as UTC"):
        store.get_historical_features(rows, features)


def test_their_wide_integers_are_not_rounded_where_a_row_has_none(team, tmp_path):
    _, store = team({"type": "sqlite", "path": "online.db"})
    rows = at(0, ad_id=["a"], owner=[2**60 + 1])
    store.apply(list(own_view(tmp_path, "owners", "ad_id", ValueType.STRING, rows)))
    features = ["owners:owner", "ad_stats:ad_impressions"]
    rows = pd.concat([at(5, ad_id=["a"]), at(-5, ad_id=["a"])])
    found = store.get_historical_features(rows, features).to_arrow()
    assert int(found.to_pandas()["owner"][0]) == 2**60 + 1
    assert found["owner"].null_count == 1


def test_precomputed_services_of_an_inner_redis_follow_materialization(team, redis_address):
    _, store = team({"type": "redis", "connection_string": redis_address})
    views = [store.get_feature_view(name) for name in ("budgets", "ad_stats")]
    theirs = FeatureService(name="theirs", features=views[:1], precompute_online=True)
    mixed = FeatureService(name="mixed", features=views, precompute_online=True)
    store.apply([theirs, mixed])
    inner = with_inner(store.config, "online")
    stock = FeatureStore(str(store.repo_path), inner)  # the repo as it was before the move
    stock.materialize(START - timedelta(1), START + timedelta(seconds=10), ["budgets"])
    assert store.get_online_features(theirs, [{"ad_id": "a"}]).to_dict()["budget"] == [10]
    store.materialize(START, LATER, ["budgets"])
    for reader, service in ((store, theirs), (stock, theirs), (store, mixed)):
        assert reader.get_online_features(service, [{"ad_id": "a"}]).to_dict()["budget"] == [50]
    assert FeatureStore(str(store.repo_path)).precompute_feature_service("theirs") == 2


def add_impression(project, second):
    events = [impression(second, ad_id="a")]
    ingest(project, [write_lines(project.folder / f"{second}.jsonl", events)])


def stored(stock):
    found = stock.get_online_features(["ad_stats:ad_impressions"], [{"ad_id": "a"}]).to_dict(True)
    return found["ad_impressions"][0], found["ad_impressions__ts"][0] - START.timestamp()


def test_an_end_in_the_future_does_not_freeze_redis(on_redis, store_of):
    project, _ = store_of([])
    stock, future = on_redis(project), datetime(2100, 1, 1, tzinfo=UTC)
    stock.materialize(START, future, ["ad_stats"])
    add_impression(project, 10)
    stock.materialize(START, future, ["ad_stats"])
    assert stored(stock) == (1, 10)
    add_impression(project, 20)
    stock.materialize_incremental(LATER, ["ad_stats"])
    assert stored(stock) == (2, 20)
    for count, second in ((3, 5), (4, 6)):  # late events, which do not move the newest time
        add_impression(project, second)
        stock.materialize(START, future, ["ad_stats"])
        assert stored(stock) == (count, 20)
    stock.materialize(START, START + timedelta(seconds=8), ["ad_stats"])
    assert stored(stock) == (4, 20)


def test_rows_that_redis_holds_with_a_future_time_are_replaced(on_redis, store_of):
    project, _ = store_of([impression(0, ad_id="a"), impression(20, ad_id="a")])
    stock = on_redis(project)
    names = [feature.name for feature in stock.get_feature_view("ad_stats").features]
    frozen = {"ad_id": "a", "event_timestamp": pd.Timestamp("2100-01-01T00:00Z")}
    stock.write_to_online_store("ad_stats", pd.DataFrame([frozen | dict.fromkeys(names, 9.0)]))
    for count, second in ((1, 10), (2, 30)):
        stock.materialize(START, START + timedelta(seconds=second), ["ad_stats"])
        assert stored(stock)[0] == count
