import json
import subprocess
import sys
from datetime import datetime, timedelta

import msgspec
import numpy as np
import polars as pl
import pytest
from feast import FeatureStore
from polars.testing import assert_frame_equal
from starlette.testclient import TestClient

import clickloom
from clickloom import ClickloomError
from clickloom_workers.jobs.export import export
from clickloom_workers.serving.app import create_app
from clickloom_workers.serving.options import ServeOptions
from tests.conftest import SMALL
from tests.conftest import clickloom as command

KEYS = ["timestamp", "query", "user_id", "ad_id"]


@pytest.fixture(scope="module")
def exported(project):
    return project.export(predict=True)


def test_import_loads_no_heavy_library():
    code = "import sys, clickloom; print(clickloom.__version__, *sys.modules)"
    version, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert version[0].isdigit()
    assert not {"numpy", "polars", "pandas", "pyarrow", "numba", "feast", "rich"} & set(modules)


def test_opening_a_folder_with_no_project_says_how_to_make_one(tmp_path):
    with pytest.raises(ClickloomError, match="clickloom init"):
        clickloom.open(tmp_path)


def test_settings_reach_the_file_and_feast_and_every_open_project(tmp_path):
    project = clickloom.init(tmp_path / "shop", SMALL | {"join": {"window": "2h"}})
    other = clickloom.open(tmp_path / "shop")
    assert other.settings.join.window == "2h" and repr(other).endswith("shop')")
    project.configure({"counters.families.by_geo": ["geo"]})
    assert "by_geo" in other.settings.families and other.settings.join.window == "2h"
    assert FeatureStore(str(project.folder)).get_feature_view("by_geo_stats")


def test_invalid_setting_makes_no_project(tmp_path):
    with pytest.raises(ClickloomError, match=r"Did you mean join\.window"):
        clickloom.init(tmp_path / "shop", {"join.windw": "2h"})
    assert not (tmp_path / "shop").exists()


def test_export_is_the_commands_file(trained, exported, tmp_path):
    export(trained, tmp_path / "rows.parquet", predict=True)
    assert_frame_equal(exported, pl.read_parquet(tmp_path / "rows.parquet"))


@pytest.mark.parametrize("given", [KEYS, [*KEYS, "title", "advertiser_id", "geo", "age"]])
def test_history_of_logged_rows_in_any_order_is_their_export(project, exported, given):
    logged = exported.sample(300, seed=1, shuffle=True)
    # A user's first impression brings a profile that the keys alone cannot know of.
    logged = logged.filter(pl.col("user_impressions") > 0)
    past = project.history(logged.select(given).to_pandas())
    shared = [name for name in past.columns if name in logged and name != "click_probability"]
    assert len(shared) > 100 and past.columns[: len(given)] == given
    assert_frame_equal(past[shared], logged[shared], check_dtypes=False)


def test_history_uses_the_fields_that_it_is_given(project, exported):
    owners = exported["advertiser_id"].value_counts(sort=True)["advertiser_id"]
    last = exported.filter(advertiser_id=owners[0]).select(KEYS).tail(1)

    def impressions(rows):
        return project.history(rows, views=["advertiser_stats"])["advertiser_impressions"].item()

    own, other = (
        impressions(last.with_columns(advertiser_id=pl.lit(o))) for o in owners.gather([0, 5])
    )
    assert impressions(last) == impressions(last.with_columns(advertiser_id=None)) == own != other


def test_history_gives_only_the_views_that_are_named(project, exported):
    logged = exported.tail(20)
    past = project.history(
        logged.select(*KEYS, "age", "gender", "interests"), views=["smoothed_coec"]
    )
    added = past.columns[7:]
    assert added and "ad_coec" not in added
    assert_frame_equal(past[added], logged[added], check_dtypes=False)


def test_history_is_feasts(project, exported):
    rows = exported.sample(50, seed=2, shuffle=True).select(*KEYS, "device")
    rows = rows.with_columns(pl.col("timestamp") + timedelta(days=9), pl.col("ad_id").reverse())
    store, entities = FeatureStore(str(project.folder)), rows.rename({KEYS[0]: "event_timestamp"})
    job = store.get_historical_features(
        entities.to_pandas(), store.get_feature_service("click_features")
    )
    theirs, ours = pl.DataFrame(job.to_arrow()).drop(entities.columns), project.history(rows)
    assert_frame_equal(ours.drop(rows.columns), theirs, check_column_order=False)
    assert 0 < ours["click_probability"].count() < len(rows)


def test_history_reads_times_and_ids_as_events_are_read(new):
    project = new({"input.time_zone": "Europe/Paris"})
    shown = {"timestamp": ["2026-03-01T09:00:00Z"], "ad_id": 7, "position": 1, "clicked": False}
    project.ingest(pl.DataFrame(shown))
    at = datetime(2026, 3, 1, 10)
    for times, ad_id in [
        ([at + timedelta(microseconds=1), at], 7),
        (["2026-03-01 10:00:01", "2026-03-01T09:00:00Z"], 7.0),
        ([1772355601, 1772355600], "7"),
    ]:
        rows = pl.DataFrame({"timestamp": times, "ad_id": ad_id})
        past = project.history(rows, views=["ad_stats"])
        assert past["ad_impressions"].fill_null(0).to_list() == pytest.approx([1, 0], abs=1e-3)
        assert "query_impressions" not in past
    assert project.history(rows.clear(), views=["ad_stats"]).schema == past.schema


@pytest.mark.parametrize(
    ("columns", "views", "message"),
    [
        ({"ad_id": ["a1"]}, None, "need the column timestamp"),
        ({"timestamp": [1], "sku": ["a1"]}, None, "at least one of"),
        ({"timestamp": [1], "ad_id": ["a1"], "Ad ID": [1]}, None, "differ in type"),
        ({"timestamp": ["2026-03-01", None], "ad_id": "a1"}, None, "row 2: timestamp is None"),
        ({"timestamp": ["03/04/2026"], "ad_id": "a1"}, None, "not one clear time"),
        ({"timestamp": [1], "ad_id": [2.0**60]}, None, "lost its last digits"),
        ({"timestamp": [1], "ad_id": ["a1"]}, ["ads"], "ads is not a view"),
    ],
)
def test_history_refuses_rows_that_it_cannot_answer(project, columns, views, message):
    with pytest.raises(ClickloomError, match=message):
        project.history(pl.DataFrame(columns), views=views)


def test_history_finds_columns_by_the_users_own_names(new):
    names = {"ad_id": ["SKU", "item.sku"], "timestamp": "shown", "query": "title"}
    project = new({f"input.fields.{ours}": theirs for ours, theirs in names.items()})
    shown = pl.DataFrame({"shown": [1772355600], "SKU": "a1", "title": "watch", "position": 1})
    project.ingest(shown.with_columns(clicked=False))
    rows = pl.DataFrame(
        {
            "Shown": 1772355601,
            "sku": ["a1", "", None],
            "ad_id": ["a2", "a1", "a2"],
            "title": "watch",
        }
    )
    past = project.history(rows, views=["query_ad_stats", "lexical"])
    assert_frame_equal(past[rows.columns], rows)
    assert past["query_ad_impressions"].round(3).to_list() == [1, 1, None]
    assert past["title_word_overlap"].count() == 0
    with pytest.raises(ClickloomError, match="column item is nested"):
        project.history(rows.with_columns(item=pl.struct("sku")))


def test_score_finds_columns_by_the_users_own_names(project, exported, monkeypatch):
    ads = exported.select("ad_id", bid=1.0).tail(3)
    monkeypatch.setenv("CLICKLOOM_INPUT__FIELDS__AD_ID", "SKU")
    scores = clickloom.open(project.folder).score(query="watch", ads=ads.rename({"ad_id": "SKU"}))
    assert scores.ads == project.score(query="watch", ads=ads).ads


def test_rebuild_applies_a_new_half_life(new, frame):
    project, ad_id = new(), frame["ad_id"][0]
    project.ingest(frame)
    project.configure({"counters.half_life": "none"})
    with pytest.raises(ClickloomError, match="rebuild"):
        project.lookup(ad_id=ad_id)
    assert "counters.half_life" in project.rebuild().changed
    assert project.lookup(ad_id=ad_id).features["ad_impressions"] == len(frame.filter(ad_id=ad_id))


def test_score_is_the_http_answer(project, trained, exported):
    row = exported.drop_nulls("user_id").row(-1, named=True)
    ads = [{"ad_id": row["ad_id"], "bid": 0.8}, {"title": "Gold watches", "bid": 1.2}]
    request = {"query": row["query"], "user_id": row["user_id"], "age": 30, "position": 2}
    request |= {"features": True, "explain": True}
    client = TestClient(create_app(trained, ServeOptions()), base_url="http://127.0.0.1")
    answer = client.post("/score", json=request | {"ads": ads}).json()
    for given in (ads, pl.DataFrame(ads), pl.DataFrame(ads).to_pandas()):
        scores = project.score(ads=given, **request)
        assert (
            msgspec.to_builtins(scores) | {"data_age_seconds": answer["data_age_seconds"]} == answer
        )
    assert scores.to_frame()["rank"].to_list() == [ad["rank"] for ad in answer["ads"]]


def test_score_takes_ids_from_any_column_and_agrees_with_lookup(project, exported):
    ids = exported["ad_id"].tail(3)
    wanted = [project.lookup(query="watch", ad_id=each).click_probability for each in ids]
    for ads in (ids, ids.to_numpy(), ids.to_pandas(), ids.to_arrow(), iter(ids)):
        scores = project.score(query=np.str_("watch"), ads=ads, position=np.int64(1))
        assert [ad.click_probability for ad in scores.ads] == pytest.approx(wanted)


@pytest.mark.parametrize("mistake", [{"colour": "red"}, {"position": 0}, {"ads": "a1"}])
def test_score_refuses_what_http_refuses(project, mistake):
    with pytest.raises(ClickloomError, match=next(iter(mistake))):
        project.score(**{"ads": ["a1"]} | mistake)


def test_one_open_project_follows_its_own_ingests_and_models_and_prints_nothing(new, capfd):
    project, rows = new({"train.positions": "all"}), clickloom.simulate(12_100, seed=7)
    ask = {"ads": [rows["ad_id"][-1]], "features": True}
    with pytest.raises(ClickloomError, match="no model"):
        project.score(**ask)
    project.ingest(rows.head(12_000))
    assert project.train().published
    before = project.score(**ask).ads[0].features["ad_impressions"] or 0
    project.ingest(rows)
    assert project.score(**ask).ads[0].features["ad_impressions"] > before
    assert capfd.readouterr() == ("", "")


def test_status_and_neighbors_are_the_commands(project, exported):
    printed = json.loads(command(project.folder, "status", "--json").stdout)
    assert project.status().keys() == printed.keys()
    assert project.status()["checks"][0] == printed["checks"][0]
    query = exported["query"].mode().min()
    printed = json.loads(command(project.folder, "neighbors", query, "--json").stdout)
    assert project.neighbors(query).to_dicts() == printed["neighbors"]


def test_evaluation_is_frames_with_intervals(project):
    found = project.evaluate(groups=False)
    baseline, *others = found.scores.to_dicts()
    assert (baseline["model"], baseline["log_loss_reduction"]) == ("baseline", None)
    for row in others:
        assert row["log_loss_reduction_low"] < row["log_loss_reduction_high"] and row["auc"] > 0.5
    assert others and "history" in found.slices and found.groups.is_empty()
