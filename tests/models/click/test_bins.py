from dataclasses import replace

import numpy as np

from clickloom_models.click.bins import fit_bins, fit_categories
from tests.models.click.market import market


def test_codes_count_the_edges_below_and_missing_is_zero():
    random = np.random.default_rng(0)
    numbers = np.array([random.lognormal(0, 3, 5000), random.uniform(-1, 1, 5000)], np.float32)
    numbers[:, ::7] = np.nan
    names = ("ad_clicks", "cosine_sum")
    bins = fit_bins(numbers, names, {"ad_clicks": 16, "cosine_sum": 50})
    codes = np.empty(numbers.shape, np.uint8)
    bins.encode(numbers, codes)
    assert (codes == (numbers[:, :, None] > bins.edges[:, None]).sum(axis=2)).all()
    assert ((codes == 0) == np.isnan(numbers)).all()
    assert codes.max(axis=1).tolist() == [16, 50]
    assert np.bincount(codes[0]).max() < 1000  # Without the log, one bin would take nearly all.


def test_categories_rank_by_count_with_codes_for_missing_and_unseen():
    rows = market(20)[0]
    seen = np.array([[9] * 8 + [2**64 - 1] * 6 + [4] + [0] * 5], np.uint64)
    categories = fit_categories(replace(rows, fields=("geo",), hashes=seen), ("geo",))
    asked = np.array([[9, 2**64 - 1, 4, 77, 0]], np.uint64)
    codes = np.empty((1, 5), np.uint8)
    categories.encode(replace(rows, fields=("geo",), hashes=asked), codes)
    assert codes.tolist() == [[2, 3, 1, 1, 0]]
