"""Polars waits for ever in a forked child once its parent has used it, as this process has."""

import multiprocessing
import subprocess
import sys

import pandas as pd
import polars as pl
import pytest

from clickloom_featurestore.feast_plugin.store_config import with_inner
from clickloom_featurestore.features.online import OnlineReader
from clickloom_models.embedding.transformer import EmbeddingTransformer
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.export import export
from tests.featurestore.feast_plugin.test_coexistence import MIXED, team  # noqa: F401
from tests.featurestore.feast_plugin.test_offline_store import START, at, just_after
from tests.models.embedding.topics import topic_log
from tests.trained import impression, keys_of

_inherited = []


def _call_inherited():
    return _inherited[-1]()


def in_forked_child(function):
    """A pool's worker, which may not start a process with multiprocessing."""
    _inherited.append(function)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(_call_inherited).get(60)


def test_history_in_a_forked_child_equals_its_parents(store, service, trained, shown):
    rows = pd.DataFrame(keys_of(shown[-50:])).assign(event_timestamp=just_after(trained))

    def ask():
        return store.get_historical_features(rows, service).to_df()

    expected = ask()
    assert expected["click_probability"].notna().all()
    pd.testing.assert_frame_equal(in_forked_child(ask), expected)


def test_logged_rows_and_rows_to_materialize_are_read_in_a_forked_child(store_of):
    _, store = store_of([impression(n, ad_id="a") for n in range(3)])
    source, stock = (
        store.get_feature_view("ad_stats").batch_source,
        with_inner(store.config, "online"),
    )
    request = stock, source, ["ad_id"], ["ad_impressions"], "event_timestamp", None, START, None

    def ask():
        logged = store.get_historical_features(None, ["ad_stats:ad_impressions"])
        latest = store.provider.offline_store.pull_latest_from_table_or_query(*request)
        return [job.to_arrow()["ad_impressions"].to_pylist() for job in (logged, latest)]

    assert ask() == in_forked_child(ask) == [[None, 1, 2], [3]]


def test_export_in_a_forked_child_writes_its_file_or_raises_its_error(store_of, tmp_path):
    project, _ = store_of([impression(n, ad_id="a") for n in range(3)])
    assert in_forked_child(lambda: export(project, tmp_path / "rows.parquet")) == 3
    assert pl.read_parquet(tmp_path / "rows.parquet")["ad_impressions"].to_list() == [None, 1, 2]
    with pytest.raises(ClickloomError, match="no model to predict with"):
        in_forked_child(lambda: export(project, tmp_path / "rows.parquet", predict=True))


def test_a_child_that_is_first_to_import_feast_gets_history(store_of):
    project, _ = store_of([impression(0, ad_id="a")])
    program = f"""
import multiprocessing, polars
polars.scan_parquet({str(project.log / "impressions*.parquet")!r}).sort("ad_id").collect()

def ask():
    import feast, pandas
    rows = pandas.DataFrame({{"ad_id": ["a"], "event_timestamp": "2026-04-01"}})
    store = feast.FeatureStore({str(project.folder)!r})
    return store.get_historical_features(rows, ["ad_stats:ad_impressions"]).to_df().iloc[0, -1]

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(ask).get(60))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1.0\n"


def test_a_lookup_by_age_in_a_forked_child_equals_its_parents(trained):
    reader = OnlineReader(trained)
    columns = {"age": ["20", "70", "25-34"], "gender": ["f"] * 3}

    def ask():
        return reader.read(columns).values[reader.names.index("demographic_impressions")].tolist()

    assert in_forked_child(ask) == ask()


def test_the_transformer_in_a_forked_child_equals_its_parents():
    times = pl.int_range(3000).cast(pl.Datetime("ms"))
    log = topic_log(3000).with_columns(pl.col("query") + " É", timestamp=times).to_pandas()

    def ask():
        fitted = EmbeddingTransformer().fit(log[:2000], log["clicked"][:2000])
        return fitted.transform(log[2000:]).tolist()

    assert ask() == in_forked_child(ask)


def test_a_retrieval_that_mixes_in_their_views_works_in_a_forked_child(team):  # noqa: F811
    _, store = team({"type": "sqlite", "path": "online.db"})
    rows = at(10, ad_id=["a"], user_id=[1], factor=[1.0])

    def ask():
        return store.get_historical_features(rows, MIXED).to_df()["pace"].tolist()

    assert ask() == in_forked_child(ask) == [5]
