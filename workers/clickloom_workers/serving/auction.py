"""The generalized second-price auction (Lee and Hu, section 1)."""

from typing import NamedTuple

import numpy as np

from clickloom_models.jit import Array


class Auction(NamedTuple):
    order: Array  # the ads, the winner first
    costs_per_click: Array  # for each ad, as given


def run_auction(bids: Array, probabilities: Array) -> Auction:
    """Rank by bid times probability. Each pays the least that keeps its rank, and the last 0.

    Of two that tie, the one given first ranks higher.
    """
    revenues = bids * probabilities
    order = np.argsort(-revenues, kind="stable")
    costs = np.zeros(len(bids))
    costs[order[:-1]] = revenues[order[1:]] / probabilities[order[:-1]]
    return Auction(order, np.minimum(costs, bids))  # rounding must not lift a cost over its bid
