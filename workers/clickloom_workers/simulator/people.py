"""Who searches, and how much each of them clicks."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from clickloom_models.jit import Array
from clickloom_workers.simulator.draws import fixed_noise, zipf_rank
from clickloom_workers.simulator.words import ids, only

_GENDERS = pl.Series(["f", "m"])
_MARITAL = pl.Series(["single", "married", "divorced"])
_OCCUPATIONS = pl.Series(
    ["office", "retail", "trades", "health", "teacher", "engineer", "student", "retired"]
)
_DEVICES = pl.Series(["mobile", "desktop", "tablet"])
_DEVICE_SHARES = (0.58, 0.35, 0.07)
_DEVICE_EFFECTS = np.array([0.1, -0.15, 0.0])
_STATES = "CA/TX/FL/NY/PA/IL/OH/GA/NC/MI/NJ/VA/WA/AZ/MA/TN/IN/MD/CO/OR"
_GEOS = "US-" + pl.Series(_STATES.split("/"))
_ANONYMOUS_SHARE = 0.12


@dataclass(frozen=True, slots=True)
class Visitors:
    """One row a page. An anonymous visitor has tastes too, which the log does not show."""

    user: Array
    interest: Array
    device: Array
    geo: Array
    fields: pl.DataFrame


class People:
    def __init__(self, rng: np.random.Generator, impressions: int, topics: list[str]) -> None:
        self._count = count = int(np.clip(impressions // 12, 50, 5_000_000))
        self._topics = pl.Series(topics)
        self._salt = int(rng.integers(2**62))
        self._age = age = (18 + 64 * rng.beta(1.6, 2.6, count)).astype(np.int16)
        self._gender = rng.integers(2, size=count, dtype=np.int16)
        ever_married = rng.random(count) < np.clip((age - 20) / 25, 0.02, 0.85)
        self._marital = (ever_married * (1 + (rng.random(count) < 0.2))).astype(np.int16)
        job = zipf_rank(rng.random(count), 6, 4)
        self._occupation = np.select([age < 23, age > 65], [6, 7], job).astype(np.int16)
        self._interest = rng.integers(len(topics), size=count, dtype=np.int16)
        self._geo = zipf_rank(rng.random(count), len(_GEOS), 3).astype(np.int16)
        self._device = rng.choice(3, count, p=_DEVICE_SHARES).astype(np.int16)
        self._propensity = (
            rng.normal(0, 0.55, count)
            + 0.008 * (age - 42)
            + rng.normal(0, 0.06, 2)[self._gender]
            + rng.normal(0, 0.06, 3)[self._marital]
            + rng.normal(0, 0.1, len(_OCCUPATIONS))[self._occupation]
        )
        self._geo_effect = rng.normal(0, 0.12, len(_GEOS))
        self._group_taste = rng.normal(0, 0.2, (2, 1, len(topics))) + rng.normal(
            0, 0.15, (2, 5, len(topics))
        )

    def visit(self, rng: np.random.Generator, pages: int) -> Visitors:
        known = rng.random(pages) >= _ANONYMOUS_SHARE
        regular = zipf_rank(rng.random(pages), self._count, max(5, self._count / 300))
        user = np.where(known, regular, rng.integers(self._count, size=pages))
        other_device = rng.choice(3, pages, p=_DEVICE_SHARES)
        device = np.where(rng.random(pages) < 0.75, self._device[user], other_device)
        profile = {
            "user_id": ids("u", user),
            "age": pl.Series(self._age[user]),
            "gender": _GENDERS.gather(self._gender[user]),
            "marital_status": _MARITAL.gather(self._marital[user]),
            "interests": self._topics.gather(self._interest[user]),
            "occupation": _OCCUPATIONS.gather(self._occupation[user]),
        }
        fields = pl.DataFrame({name: only(column, known) for name, column in profile.items()})
        fields = fields.with_columns(
            geo=_GEOS.gather(self._geo[user]), device=_DEVICES.gather(device)
        )
        return Visitors(user, self._interest[user], device, self._geo[user], fields)

    def log_odds(self, visitors: Visitors, page: Array, topic: Array, advertiser: Array) -> Array:
        """What the visitor of each page adds to an ad's log odds of a click."""
        user = visitors.user[page]
        age_band = np.minimum((self._age[user] - 18) // 10, 4)
        return (
            self._propensity[user]
            + self._group_taste[self._gender[user], age_band, topic]
            + 0.3 * (visitors.interest[page] == topic)
            + 0.3 * fixed_noise(self._salt, user, advertiser)
            + _DEVICE_EFFECTS[visitors.device[page]]
            + self._geo_effect[visitors.geo[page]]
        )
