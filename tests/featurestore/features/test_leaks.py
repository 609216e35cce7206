"""Nothing that is learned from a label may reach its own row, or an earlier one."""

import numpy as np
import polars as pl
import pytest

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.registry.live_model import LiveModel
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.metrics import auc_difference
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.reading import files
from clickloom_workers.simulator.market import Market
from clickloom_workers.training.job import train
from clickloom_workers.training.sample import Sample

ROWS = 24_000


@pytest.fixture(scope="module")
def shown():
    """Labels that follow nothing but position."""
    rows = pl.concat(chunk.impressions for chunk in Market(ROWS, seed=5).chunks())
    clicked = np.random.default_rng(0).random(ROWS) < 0.3 / rows["position"].to_numpy()
    return rows.drop("true_probability", "click_timestamp").with_columns(clicked=clicked)


def ingest_table(project, table):
    """Each click is a record of its own, with its impression's very timestamp."""
    clicks = table.filter("clicked").select("impression_id", "timestamp", type=pl.lit("click"))
    parts = (table.drop("clicked").with_columns(type=pl.lit("impression")), clicks)
    paths = [project.folder / f"{len(table)}-{number}.parquet" for number in range(2)]
    for part, path in zip(parts, paths, strict=True):
        part.write_parquet(path)
    ingest(project, paths)
    return project


def logged(project):
    with open_history(project) as history:
        return Sample.joined(project.settings, map(Sample.of, history.logged()))


def test_labels_that_follow_only_position_give_an_auc_of_one_half_at_the_top(shown, make_project):
    project = ingest_table(make_project(), shown.head(14_000))
    assert train(project).published
    rows = logged(ingest_table(project, shown.slice(14_000))).take(slice(14_000, None))
    top = rows.take(np.flatnonzero(rows.rows.positions == 1))

    def is_chance(scores, level):
        found = auc_difference(top.clicked, scores, np.zeros(len(top)), level=level)
        return found.low <= 0 <= found.high

    assert is_chance(LiveModel(project.models).current().model.predict(top.rows), 0.99)
    features = zip(top.rows.names, np.nan_to_num(top.rows.values, nan=-9), strict=True)
    assert not [name for name, values in features if not is_chance(values, 0.9999)]


def test_changing_labels_from_a_row_on_changes_no_feature_up_to_that_row(
    shown, make_project, monkeypatch
):
    # So that this short log's batches follow its size, as those of a long one do.
    monkeypatch.setattr(files, "MIN_BATCH_EVENTS", 1)
    row = 18_001
    flipped = shown.with_columns(pl.col("clicked") ^ (pl.int_range(ROWS) >= row))
    before, after = (logged(ingest_table(make_project(), table)) for table in (shown, flipped))
    assert np.flatnonzero(before.clicked != after.clicked)[0] == row
    names, first, second = before.rows.names, before.rows.values, after.rows.values
    similarities = [names.index(name) for name in SIMILARITY_FEATURES]
    assert np.isfinite(first[similarities, :row]).mean() > 0.5
    np.testing.assert_array_equal(first[:, : row + 1], second[:, : row + 1])
    changed = np.abs(first[:, -1000:] - second[:, -1000:]) > 0
    assert changed[[*similarities, names.index("ad_coec")]].any(axis=1).all()
