# ruff: noqa: F811
import numpy as np
import pandas as pd
import polars as pl
import pytest
from feast import FeatureStore
from starlette.testclient import TestClient

from clickloom_featurestore.feast_plugin.repo import create_repo
from clickloom_featurestore.features import views
from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.settings.loading import make_settings
from clickloom_models.strings import Strings
from clickloom_models.text.tokens import FIRST_TOKEN, TextColumn
from clickloom_workers.jobs.export import export_frames
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.lookup import lookup
from clickloom_workers.serving.app import create_app
from clickloom_workers.serving.options import ServeOptions
from clickloom_workers.training.job import train
from clickloom_workers.training.sample import plan_sample
from tests.conftest import write_lines
from tests.trained import impression, keys_of, shown, trained  # noqa: F401
from tests.workers.training.samples import draw_sample

KEYS = ["user_id", "query", "ad_id"]


def entity_rows(exported):
    keys = pl.col(KEYS).fill_null("")
    return exported.select(keys, event_timestamp="timestamp").to_pandas()


def word_counts(column):
    return np.diff(column.words.bounds[:, FIRST_TOKEN])[column.words.text_of]


def impressions_per_word(inputs, features):
    """Reads both a counter and a text."""
    words = word_counts(inputs.texts.title)
    return features.column("ad_impressions")[None] / np.maximum(words, 1)


def test_a_feature_declared_once_has_one_value_on_every_path(
    make_project, market_file, shown, monkeypatch
):
    name, ref = "per_word", "wordiness:per_word"
    view = views.View("wordiness", "New", (name,), impressions_per_word, ("title",), ("ad_stats",))
    monkeypatch.setattr(views, "COMPUTED_VIEWS", [*views.COMPUTED_VIEWS, view])
    project = make_project({"train.positions": "all"})
    create_repo(project)
    ingest(project, [market_file])
    assert train(project).published
    store, (keys,) = FeatureStore(str(project.folder)), keys_of(shown[-1:])
    assert store.get_feature_view("wordiness").join_keys == ["ad_id"]

    found = lookup(project, keys).features
    value = found[name]
    (words,) = word_counts(TextColumn.of(Strings.of([shown[-1]["title"]])))
    assert value == found["ad_impressions"] / words > 0
    assert store.get_online_features([ref], [keys]).to_dict()[name] == [value]
    request = {"query": keys["query"], "ads": [keys["ad_id"]], "features": True}
    with TestClient(create_app(project, ServeOptions()), "http://127.0.0.1") as client:
        assert client.post("/score", json=request).json()["ads"][0]["features"][name] == value
    assert name in OnlineReader(project).model.current().model.encoder.measures.sources.given

    # The next impression of that ad is logged with what the lookups have just given.
    next_one = impression(
        0, **keys, impression_id="next", timestamp=project.manifest().newest_us + 1
    )
    ingest(project, [write_lines(project.folder / "next.jsonl", [next_one])])
    exported = pl.concat(export_frames(project))
    assert exported[name][-1] == pytest.approx(value, rel=1e-9)
    past = store.get_historical_features(entity_rows(exported), [ref]).to_df()
    np.testing.assert_allclose(past[name], exported[name], rtol=1e-12)
    with open_history(project) as history:
        rows = draw_sample(history, plan_sample(history, read_labels(project), 0)).rows
    assert len(rows) == len(exported)
    trained_on = rows.values[rows.names.index(name)]
    np.testing.assert_array_equal(trained_on, exported[name].cast(pl.Float32))


def derived_refs(store):
    derived = map(store.get_feature_view, views.DERIVED_VIEWS)
    return [f"{view.name}:{feature.name}" for view in derived for feature in view.features]


def assert_equal_columns(found, exported, refs):
    for name in (ref.split(":")[1] for ref in refs):
        expected = exported[name] if name in exported else np.full(len(exported), np.nan)
        np.testing.assert_array_equal(np.array(found[name], float), expected, err_msg=name)


def test_smoothed_coecs_and_exposures_in_history_equal_exports(trained):
    store = FeatureStore(str(trained.folder))
    refs, exported = derived_refs(store), pl.concat(export_frames(trained, predict=True))
    derived = pl.selectors.ends_with("_smoothed_coec", "_exposure")
    assert {ref.split(":")[1] for ref in refs} == set(exported.select(derived).columns)
    assert exported["ad_exposure"].dtype == pl.Float32 and exported["ad_exposure"].std() > 0
    past = store.get_historical_features(entity_rows(exported), refs).to_df()
    assert_equal_columns(past, exported, refs)


def test_smoothed_coecs_need_no_model_and_follow_the_one_that_is_trained(
    make_project,
    market_events,
    shown,
):
    """With no advertisers, a model has no parent to smooth campaigns toward."""
    project = make_project({"train.positions": "all", "counters.half_life": "none"})
    create_repo(project)
    events = [{k: v for k, v in each.items() if k != "advertiser_id"} for each in market_events]
    ingest(project, [write_lines(project.folder / "events.jsonl", events)])
    store, rows = FeatureStore(str(project.folder)), keys_of(shown[-20:])
    refs = derived_refs(store)
    counts = ["ad_stats:ad_expected_clicks", "ad_stats:ad_impressions"]
    early = store.get_online_features(refs + counts, rows).to_df()
    exposures = early["ad_expected_clicks"] / early["ad_impressions"]
    np.testing.assert_allclose(early["ad_exposure"], exposures, rtol=1e-6)
    assert early["campaign_smoothed_coec"].notna().all()

    assert train(project).published
    online = FeatureStore(str(project.folder)).get_online_features(refs, rows).to_df()
    assert pd.isna(online["campaign_smoothed_coec"]).all()
    now_us = project.manifest().newest_us + 1
    page = [
        impression(n, **keys, impression_id=f"next{n:02}", timestamp=now_us)
        for n, keys in enumerate(rows)
    ]
    ingest(project, [write_lines(project.folder / "next.jsonl", page)])
    exported = pl.concat(export_frames(project, predict=True)).tail(len(rows))
    assert_equal_columns(online, exported.sort("impression_id"), refs)


def test_settings_that_derive_nothing_give_no_empty_view():
    declared = views.declared_views(make_settings({"preset": "paper"}))
    assert declared.keys().isdisjoint(views.DERIVED_VIEWS)
