"""How much of a simulated log's truth can be learned at all.

Part of each click's log odds is noise drawn for one user or one pair, which only that key's own
clicks can reveal. An oracle is told the rest exactly, and the noise's variance. It learns the noise
from all earlier pages by an assumed-density filter, which is close to the Bayesian posterior.
"""

from typing import Any
from unittest.mock import patch

import numpy as np
import polars as pl
import xxhash
from scipy.special import logit

from clickloom_models.jit import Array, kernel
from clickloom_workers.simulator.draws import fixed_noise
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.people import _DEVICE_EFFECTS, Visitors
from clickloom_workers.simulator.traffic import EXAMINATION, Traffic

# The simulator's spreads, by the fields of the key that the noise is drawn for.
OF_USERS = {("user_id",): 0.55, ("user_id", "advertiser_id"): 0.3}
OF_QUERIES = {("query",): 0.25, ("query", "ad_id"): 0.3}


def oracles(traffic: Traffic) -> pl.DataFrame:
    """A column of predictions for each oracle, and a row for each top impression."""
    rows = _hidden_parts(traffic)
    told = rows["log_odds"] - rows["of_users"]
    found = {"Oracle: told all but users' noise": _learn(rows, told, OF_USERS)}
    if isinstance(traffic, Market):
        told -= rows["of_queries"]
        found["Oracle: nor queries' noise"] = _learn(rows, told, OF_USERS | OF_QUERIES)
    return pl.DataFrame(found).filter(rows["position"] == 1)


def _hidden_parts(traffic: Traffic) -> pl.DataFrame:
    people, drawn, parts = traffic.people, [], []
    traits = (people._gender, people._marital, people._occupation)
    told = np.column_stack([people._age, *(np.eye(each.max() + 1)[each] for each in traits)])
    own = people._propensity - told @ np.linalg.lstsq(told, people._propensity)[0]
    log_odds = people.log_odds

    def recorded(visitors: Visitors, page: Array, topic: Array, advertiser: Array) -> Array:
        user, whole = visitors.user[page], log_odds(visitors, page, topic, advertiser)
        noise = own[user] + 0.3 * fixed_noise(people._salt, user, advertiser)
        # Of an anonymous visitor, the log shows the device and the place and nothing else.
        shown = people._geo_effect[visitors.geo[page]] + _DEVICE_EFFECTS[visitors.device[page]]
        anonymous = visitors.fields["user_id"].is_null().to_numpy()[page]
        drawn.append(np.where(anonymous, whole - shown, noise))
        return whole

    with patch.object(people, "log_odds", recorded):
        for rows in (chunk.impressions for chunk in traffic.chunks()):
            seen = EXAMINATION[rows["position"].to_numpy() - 1]
            columns: dict[str, Any] = {
                "+".join(key): pl.concat_str(key, separator="\t").hash() * _is_whole(key)
                for key in OF_USERS | OF_QUERIES
            }
            columns["log_odds"] = logit(rows["true_probability"].to_numpy() / seen)
            columns["of_users"] = drawn.pop()
            if isinstance(traffic, Market):
                key = np.array([xxhash.xxh3_64_intdigest(q.encode()) for q in rows["query"]], "u8")
                ad = rows["ad_id"].str.slice(1).cast(pl.Int64).to_numpy()
                pair = 0.3 * fixed_noise(traffic._salt + 1, key, ad)
                columns["of_queries"] = 0.25 * fixed_noise(traffic._salt, key) + pair
            clicked = pl.col("click_timestamp").is_not_null()
            parts.append(rows.select("position", clicked=clicked, **columns))
    return pl.concat(parts)


def _is_whole(key: tuple[str, ...]) -> pl.Expr:
    return pl.all_horizontal(pl.col(key).is_not_null()).cast(pl.UInt64)


def _learn(rows: pl.DataFrame, told: pl.Series, spreads: dict[tuple[str, ...], float]) -> Array:
    keys = (rows["+".join(key)] for key in spreads)
    places = np.array([(key.rank("dense") * (key != 0)).to_numpy() for key in keys])
    positions, clicked = rows["position"].to_numpy(), rows["clicked"].to_numpy()
    priors = np.array(list(spreads.values())) ** 2
    beliefs = np.zeros((len(priors), places.max() + 1, 2), np.float32)
    beliefs[:, :, 1] = priors[:, None]
    return _filter(places, beliefs, told.to_numpy(), EXAMINATION[positions - 1], clicked)


@kernel
def _filter(places: Array, beliefs: Array, told: Array, seen: Array, clicked: Array) -> Array:
    """`beliefs` is [kind, place, (mean, variance)]. Place 0 is a missing key, and never learns.

    A page's top row is predicted before any of the page is learned from.
    """
    predicted = np.empty(len(told))
    for row in range(len(told)):
        mean, variance = told[row], 0.0
        for kind in range(len(places)):
            mean += beliefs[kind, places[kind, row], 0]
            variance += beliefs[kind, places[kind, row], 1]
        flattening = 1 / np.sqrt(1 + variance * np.pi / 8)
        liked = 1 / (1 + np.exp(-mean * flattening))
        predicted[row] = chance = liked * seen[row]
        slope = flattening * (1 - liked) / (1 - chance)
        for kind in range(len(places)):
            if places[kind, row]:
                belief = beliefs[kind, places[kind, row]]
                belief[0] += belief[1] * slope * (clicked[row] - chance)
                belief[1] /= 1 + belief[1] * slope**2 * chance * (1 - chance)
    return predicted
