import math
import random
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from feast import FeatureStore
from feast.infra.offline_stores.file_source import SavedDatasetFileStorage

from clickloom_featurestore.features import retrieval
from clickloom_featurestore.project import Project
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.export import export
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from tests.conftest import write_lines
from tests.reference import Reference
from tests.snapshots import snapshot_times_us
from tests.trained import impression, keys_of

KEYS = ["user_id", "query", "ad_id"]
START = pd.Timestamp("2026-03-01T10:00:00Z")
PROFILE = ("demographic", "marital_status", "interests", "occupation")


def at(*seconds, **columns):
    return pd.DataFrame(columns | {"event_timestamp": START + pd.to_timedelta(seconds, "s")})


def values(store, features, rows):
    found = store.get_historical_features(rows, features).to_arrow()
    return found[features[0].split(":")[1]].to_pylist()


def just_after(project):
    return pd.Timestamp(project.manifest().newest_us + 1, unit="us", tz="UTC")


def assert_close(found, expected, names):
    for name in names:
        first, second = (np.array(side[name], np.float64) for side in (found, expected))
        np.testing.assert_allclose(first, second, rtol=1e-6, atol=1e-12, err_msg=name)


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "rows.parquet"
    export(trained, path, predict=True)
    return pd.read_parquet(path).rename(columns={"timestamp": "event_timestamp"})


def test_on_a_paused_stream_history_equals_online_for_every_feature(store, trained, shown):
    draw = random.Random(0)
    rows = keys_of(draw.sample(shown, 300))
    rows += [{key: draw.choice(rows)[key] for key in KEYS} for _ in range(300)]
    rows += [dict.fromkeys(KEYS, "unseen"), dict.fromkeys(KEYS, "")]
    for row in rows:
        texts = draw.choice(shown)
        row |= {"query_text": row["query"], "title": texts["title"], "description": "free delivery"}
        row |= {"device": draw.choice(["", "mobile"])}
    refs = [
        f"{v.name}:{feature.name}" for v in store.list_feature_views() for feature in v.features
    ]
    online = store.get_online_features(refs, rows).to_dict()
    asked = pd.DataFrame(rows).assign(event_timestamp=just_after(trained))
    past = store.get_historical_features(asked, refs).to_df()
    names = [ref.split(":")[1] for ref in refs]
    assert_close(past, online, names)
    assert all(past[name].notna().any() for name in names if "_ctr_p" not in name)


def test_logged_impressions_get_the_features_that_they_are_trained_on(store, service, exported):
    rows = exported.sample(3000, random_state=0).reset_index(drop=True)
    found = store.get_historical_features(rows[[*KEYS, "event_timestamp"]], service).to_df()
    names = found.columns.difference(
        [*KEYS, "event_timestamp", "click_probability", "model_version"]
    )
    assert_close(found, rows, [name for name in names if not name.startswith(PROFILE)])
    first_seen = rows["user_id"].map(exported.groupby("user_id")["event_timestamp"].min())
    returning = rows["event_timestamp"] > first_seen
    assert 100 < returning.sum() < len(rows) and len(names) > 120
    assert_close(found[returning], rows[returning], names)
    assert found.loc[~returning, "demographic_impressions"].isna().all()


def test_threads_that_spill_to_disk_give_the_values_of_one_thread(
    store, service, trained, shown, monkeypatch
):
    rows = pd.DataFrame(keys_of(shown[-600:]))
    rows["event_timestamp"] = [pd.Timestamp(row["timestamp"]) for row in shown[-600:]]
    rows.loc[::2, "event_timestamp"] = just_after(trained)
    with monkeypatch.context() as patch:
        patch.setattr(retrieval, "_THREADS", 1)
        alone = store.get_historical_features(rows, service).to_df()
    monkeypatch.setenv("CLICKLOOM_COUNTERS__MEMORY", "512KiB")
    monkeypatch.setattr(retrieval, "_ASSEMBLED_AT_ONCE", 70)
    assert alone["click_probability"].nunique() > 200
    pd.testing.assert_frame_equal(store.get_historical_features(rows, service).to_df(), alone)


def test_any_moment_agrees_with_the_plain_reference(store, trained, market_events):
    reference, draw = Reference(market_events, trained.settings), random.Random(1)
    rows = draw.sample(reference.impressions, 25)
    moments = [draw.randrange(row["time_us"], reference.newest_us + 10**11) for row in rows]
    asked = pd.DataFrame(keys_of(rows)).assign(event_timestamp=pd.to_datetime(moments, unit="us"))
    views = ("query_ad", "advertiser", "user", "user_advertiser")
    names = [(f"{view}_stats", f"{view}_{part}") for view in views for part in ("coec", "clicks")]
    found = store.get_historical_features(asked, [":".join(name) for name in names]).to_df()
    expected = pd.DataFrame(map(reference.features, rows, moments, strict=False))
    assert_close(found, expected, [name for _, name in names])


def test_the_served_probability_equals_the_trainers(copied, shown, tmp_path):
    """The trainer's is that of `export --predict`, for the same page shown a moment later."""
    project, store = Project.open(copied), FeatureStore(str(copied))
    page = [row | {"position": 1} for row in shown[-25:] if row.get("user_id")]
    rows = [{key: row.get(key) for key in (*KEYS, "geo", "device")} for row in page]
    served = store.get_online_features(["prediction:click_probability"], rows).to_dict()
    moment = just_after(project).isoformat()
    again = [
        row | {"impression_id": f"again{n}", "timestamp": moment} for n, row in enumerate(page)
    ]
    for row in again:
        del row["request_id"]
    ingest(project, [write_lines(tmp_path / "again.jsonl", again)])
    export(project, tmp_path / "rows.parquet", predict=True)
    logged = pd.read_parquet(tmp_path / "rows.parquet").set_index("impression_id")
    assert_close(served, logged.loc[[row["impression_id"] for row in again]], ["click_probability"])


def test_order_duplicates_and_other_columns_are_kept(store_of):
    _, store = store_of([impression(10 * n, ad_id=ad) for n, ad in enumerate([7, 7, 8])])
    rows = at(30, 5, 30, 30, 30, 0, ad_id=[7, 7, 8, 7, None, 7], label=list("abcdef"))
    rows.index = [9, 9, 3, 2, 1, 0]
    found = store.get_historical_features(rows, ["ad_stats:ad_impressions"], True).to_df()
    expected = rows.assign(ad_stats__ad_impressions=[2, 1, 1, 2, math.nan, math.nan])
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True))
    assert values(store, ["ad_stats:ad_impressions"], rows[:0]) == []


def test_an_event_is_seen_only_after_its_own_moment(store_of):
    click = {"type": "click", "impression_id": "i10", "timestamp": "2026-03-01T10:00:20Z"}
    _, store = store_of([impression(10, ad_id="a"), click])
    rows = at(10, 10, 20, 20, ad_id=["a"] * 4)
    rows["event_timestamp"] += pd.to_timedelta([999, 1000, 999, 1000], "ns")
    assert values(store, ["ad_stats:ad_clicks"], rows) == [None, 0, 0, 1]
    rows["event_timestamp"] = rows["event_timestamp"].dt.tz_convert("Asia/Tokyo")
    assert values(store, ["ad_stats:ad_clicks"], rows) == [None, 0, 0, 1]


def test_owners_texts_and_profiles_are_those_of_the_moment(store_of):
    _, store = store_of(
        [
            impression(0, ad_id="other", advertiser_id="v", user_id="w", age=30, gender="f"),
            impression(
                10, ad_id="a", advertiser_id="v", title="red", user_id="u", age=30, gender="f"
            ),
            impression(
                20, ad_id="a", advertiser_id="x", title="blue", user_id="u", age=70, gender="f"
            ),
            impression(25, ad_id="a", user_id="u"),
        ]
    )
    rows = at(5, 15, 30, ad_id=["a"] * 3, user_id=["u"] * 3, query=["red"] * 3)
    assert values(store, ["advertiser_stats:advertiser_impressions"], rows) == [None, 2, 2]
    assert values(store, ["lexical:title_word_overlap"], rows) == [None, 1, 0]
    assert values(store, ["demographic_stats:demographic_impressions"], rows) == [None, 2, 1]


def test_an_unlogged_row_is_scored_by_the_newest_snapshot_older_than_it(store_of, tmp_path):
    write_events(Market(4000, seed=3), tmp_path / "all.jsonl")
    lines = (tmp_path / "all.jsonl").read_text().splitlines(keepends=True)
    project, store = store_of([])
    features = [f"text_similarity:text_{name}" for name in SIMILARITY_FEATURES]
    row = pd.read_json(tmp_path / "all.jsonl", lines=True).dropna(subset="description").iloc[0]
    texts = {
        "query_text": row["bid_term"],
        "title": row["title"],
        "description": row["description"],
    }
    served = []
    for part in (lines[:2000], lines[2000:]):
        (tmp_path / "part.jsonl").write_text("".join(part))
        ingest(project, [tmp_path / "part.jsonl"])
        served += store.get_online_features(features, [texts]).to_dict()["text_cosine_title"]
    first, last = snapshot_times_us(project.matrix)
    window_us = project.settings.join.window.us  # the snapshot has seen clicks that late
    moments = pd.to_datetime(
        [first, first + window_us, first + window_us + 1, last, 2 * last], unit="us"
    )
    rows = pd.DataFrame([texts] * 5).assign(event_timestamp=moments)
    assert None not in served and served[0] != served[1]
    assert values(store, features, rows) == [None, None, served[0], served[0], served[1]]
    rows = rows.assign(query=row["bid_term"], ad_id=row["ad_id"])
    assert values(store, ["similarity:cosine_title"], rows) == values(store, features, rows)


def test_no_row_is_predicted_by_a_model_fitted_to_its_future(store, trained, shown):
    rows = pd.DataFrame(keys_of(shown[:2]))
    rows["event_timestamp"] = [pd.Timestamp(shown[100]["timestamp"]), just_after(trained)]
    assert values(store, ["prediction:model_version"], rows) == [None, 1]


def test_with_no_entity_rows_the_logged_impressions_are_used(store_of):
    _, store = store_of([impression(10 * n, ad_id="a") for n in range(4)])
    start, end = (datetime(2026, 3, 1, 10, 0, second, tzinfo=UTC) for second in (10, 20))
    job = store.get_historical_features(None, ["ad_stats:ad_impressions"], False, start, end)
    assert job.to_df()["ad_impressions"].tolist() == [1, 2]


def test_an_empty_project_gives_nulls(store_of):
    _, store = store_of([])
    rows = at(0, user_id=["u"], query=["q"], ad_id=["a"])
    found = store.get_historical_features(rows, store.get_feature_service("click_features")).to_df()
    assert found["ad_coec"].isna().all() and found["query_words"].tolist() == [1]


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_a_retrieval_can_be_saved_as_a_data_set(store_of):
    project, store = store_of([impression(0, ad_id="a")])
    job = store.get_historical_features(at(5, ad_id=["a"]), ["ad_stats:ad_impressions"])
    storage = SavedDatasetFileStorage(str(project.folder / "saved.parquet"))
    store.create_saved_dataset(job, "saved", storage)
    assert store.get_saved_dataset("saved").to_df()["ad_impressions"].tolist() == [1]


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ("SELECT 1", ClickloomError, "pandas DataFrame"),
        (at(0, math.nan, ad_id=["a", "b"]), ClickloomError, "null in entity row 1"),
        (pd.DataFrame({"ad_id": ["a"], "event_timestamp": [5]}), ClickloomError, "no unit"),
        (at(0, query=["q"]), KeyError, "ad_id"),
    ],
)
def test_bad_entity_rows_are_refused(store, rows, error, message):
    with pytest.raises(error, match=message):
        store.get_historical_features(rows, ["ad_stats:ad_coec"])


def clicked_log(store_of, times, settings=None):
    """A project in which one ad was shown and clicked at each of these times."""
    project, store = store_of([], settings)
    rows = pd.DataFrame({"timestamp": times, "ad_id": "a", "position": 1, "clicked": 1})
    rows.to_csv(project.folder / "log.csv", index=False)
    ingest(project, [project.folder / "log.csv"])
    return store


PARIS = {"input.time_zone": "Europe/Paris"}
CLICKS = ["ad_stats:ad_clicks"]


@pytest.mark.parametrize(
    "times",
    [
        ["2026-03-14 10:00:00", "2026-03-14 10:20:00", "2026-03-14 10:40:00"],
        ["2026-03-29 01:50:00", "2026-03-29 02:30:00", "2026-03-29 03:40:00"],  # 02:30 is skipped
        ["2026-10-25 01:50:00", "2026-10-25 02:30:00", "2026-10-25 03:10:00"],  # 02:30 is repeated
    ],
)
def test_naive_entity_times_are_in_the_zone_of_the_events(store_of, times):
    store = clicked_log(store_of, times, PARIS)
    logged = store.get_historical_features(None, CLICKS).to_df()["event_timestamp"]
    naive = pd.to_datetime(times)
    tokyo = logged.dt.tz_convert("Asia/Tokyo")
    mixed = [tokyo[0].isoformat(), *times[1:]]
    for given in (naive, naive.as_unit("s"), times, mixed, logged, tokyo):
        rows = pd.DataFrame({"ad_id": "a", "event_timestamp": given}).set_axis([5, 5, 1])
        found = store.get_historical_features(rows, CLICKS).to_arrow()
        assert found["ad_clicks"].to_pylist() == [None, 1, 2]
        assert found["event_timestamp"].to_pylist() == logged.tolist()
    job = store.get_historical_features(None, CLICKS, False, naive[1], naive[1])
    assert job.to_df()["ad_clicks"].tolist() == [1]


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        ([f"2026-03-14T10:0{n}:00.123456{n}99Z" for n in range(10)], None),
        ([1773482400.123 + 60.007 * n for n in range(10)], "s"),
    ],
)
def test_a_row_with_nanoseconds_does_not_count_itself(store_of, times, unit):
    store = clicked_log(store_of, times)
    rows = pd.DataFrame({"ad_id": "a", "event_timestamp": pd.to_datetime(times, unit=unit)})
    assert values(store, ["ad_stats:ad_impressions"], rows) == [None, *range(1, 10)]


def test_entity_columns_come_back_with_their_types_and_every_digit(store_of):
    wide = 1234567890123456789
    _, store = store_of([impression(0, ad_id="a", user_id=str(wide))])
    rows = at(5, 5, user_id=pd.array([wide, None], "Int64"), small=pd.array([1, None], "Int8"))
    rows["unsigned"] = pd.array([2**64 - 1, None], "UInt64")
    rows["kind"], rows["objects"] = pd.Categorical(["x", "y"]), np.array([wide, None], object)
    found = store.get_historical_features(rows, ["user_stats:user_impressions"]).to_df()
    expected = rows.astype({"objects": "Int64"}).assign(user_impressions=[1, math.nan])
    pd.testing.assert_frame_equal(found, expected, check_exact=True)


@pytest.mark.parametrize("rounded", [np.float64(1234567890123456789), np.float32(123456789)])
def test_an_id_that_a_float_has_rounded_is_refused(store, rounded):
    with pytest.raises(ClickloomError, match=r"ad_id in entity row 0 .* lost its last digits"):
        values(store, CLICKS, at(0, ad_id=np.array([rounded])))
    with pytest.raises(ClickloomError, match="lost its last digits"):
        store.get_online_features(CLICKS, [{"ad_id": rounded}])


def test_history_takes_bytes_keys_and_entity_names(store_of):
    _, store = store_of([impression(0, ad_id="é", query="q")])
    for keys in ({"ad_id": ["é".encode()]}, {"clickloom_ad_id": ["é"]}):
        rows = at(5, query=["q"], **keys)
        assert values(store, ["query_ad_stats:query_ad_impressions"], rows) == [1]
