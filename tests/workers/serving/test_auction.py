import numpy as np
import pytest

from clickloom_workers.serving.auction import run_auction


def test_each_pays_the_next_bid_times_the_ratio_of_their_probabilities():
    order, costs = run_auction(np.array([1.0, 4.0, 2.0]), np.array([0.1, 0.05, 0.2]))
    assert order.tolist() == [2, 1, 0]
    assert costs.tolist() == pytest.approx([0, 1.0 * 0.1 / 0.05, 4.0 * 0.05 / 0.2])


def test_in_a_tie_the_first_wins_and_pays_no_more_than_its_bid():
    for probability in np.random.default_rng(0).random(200):
        order, costs = run_auction(np.full(2, 0.7), np.full(2, probability))
        assert order.tolist() == [0, 1] and 0.7 - 1e-12 < costs[0] <= 0.7
