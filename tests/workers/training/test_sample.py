import numpy as np
import pytest

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.labels import read_labels
from clickloom_workers.training.sample import most_rows, plan_sample
from tests.workers.training.conftest import DAY_US, copied
from tests.workers.training.samples import draw_sample


def drawn(project, window_us=0):
    with open_history(project) as history:
        return draw_sample(history, plan_sample(history, read_labels(project), window_us))


def test_window_that_fits_is_taken_whole(whole):
    everything, newest = drawn(whole), drawn(whole, 2 * DAY_US)
    expected = everything.since(read_labels(whole).closed_us - 2 * DAY_US)
    assert len(everything) == 24_000 and 3000 < len(newest) < 5000 and (newest.weights == 1).all()
    np.testing.assert_equal(newest.arrays(), expected.arrays())


def test_window_beyond_memory_keeps_clicks_and_weighs_the_rest(whole, tmp_path):
    project = copied(whole, tmp_path / "p", {"train.memory": "16MiB", "train.positions": "all"})
    everything, sample = drawn(whole), drawn(project)
    assert len(sample) == pytest.approx(most_rows(project.settings), rel=0.03)
    assert len(sample) < 10_000 and sample.clicked.sum() == everything.clicked.sum()
    for position in (1, 2):
        total = sample.weights[sample.rows.positions == position].sum()
        assert total == pytest.approx((everything.rows.positions == position).sum(), rel=0.08)
    same = everything.take(np.flatnonzero(np.isin(everything.ids, sample.ids)))
    np.testing.assert_equal(sample.rows.values, same.rows.values)


def test_fitting_to_the_top_gives_it_most_of_the_room(whole, tmp_path):
    project = copied(whole, tmp_path / "p", {"train.memory": "8MiB"})
    everything, sample = drawn(whole), drawn(project)
    assert len(sample) == pytest.approx(most_rows(project.settings), rel=0.05)
    top, all_top = sample.rows.positions == 1, everything.rows.positions == 1
    assert top.mean() > 0.75 and sample.clicked[top].sum() == everything.clicked[all_top].sum()
    lower_clicks = sample.weights[~top] @ sample.clicked[~top]
    assert lower_clicks == pytest.approx(everything.clicked[~all_top].sum(), rel=0.1)
