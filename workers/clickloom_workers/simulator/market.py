"""The ad market: what people search for, and which ads suit it.

Benchmark figures are comparable only while a seed gives the same clicks. A test pins them.
"""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl
import xxhash

from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_workers.simulator import words
from clickloom_workers.simulator.draws import fixed_noise, fixed_uniform, zipf_rank
from clickloom_workers.simulator.people import People, Visitors
from clickloom_workers.simulator.supply import (
    ATTRIBUTES,
    MIN_SLOTS,
    PHRASES,
    PHRASES_PER_MOTIVE,
    PRODUCT_ATTRIBUTES,
    TOPIC_COUNT,
    Supply,
)
from clickloom_workers.simulator.traffic import START, Searches, Traffic
from clickloom_workers.simulator.words import only

_BEFORE = pl.Series([word for before, _, _ in words.MOTIVES for word in before.split("/")])
_AFTER = pl.Series([word for _, after, _ in words.MOTIVES for word in after.split("/")])
_WORDS_PER_MOTIVE = len(_BEFORE) // len(words.MOTIVES)
# In the order of MOTIVES. The last entry is for a query that shows none.
_MOTIVE_EFFECTS = np.array([0.25, -0.1, 0.45, 0.0, -0.7, 0.0])
_WORDINGS = 20_000
_BROAD_MATCHES = 4


@dataclass(frozen=True, slots=True)
class _Queries:
    """Text, and the intent behind it. -1 stands for what a query leaves unsaid."""

    text: pl.Series
    key: Array
    product: Array
    attribute: Array
    motive: Array
    brand: Array


class Market(Traffic):
    """From `shift_at`, a fraction of the span, people like other ads, phrases and products.

    >>> sum(len(chunk.impressions) for chunk in Market(1000, seed=1).chunks())
    1000
    """

    def __init__(
        self,
        impressions: int,
        seed: int = 0,
        *,
        days: float = 28,
        start: datetime = START,
        shift_at: float | None = None,
    ) -> None:
        super().__init__(impressions, seed, days, start)
        if shift_at is not None and not 0 <= shift_at <= 1:
            raise ClickloomError(f"shift_at is {shift_at}. Give a fraction of the span, 0 to 1.")
        self._shift_at = np.inf if shift_at is None else shift_at
        rng = np.random.default_rng([seed, 0])
        self._salt = int(rng.integers(2**62))
        self._supply = supply = Supply(rng, impressions)
        self.inventory = supply.inventory
        self.people = People(rng, impressions, list(words.TOPICS))
        # Row 0 holds before the shift, and row 1 after it.
        self._appeal = np.stack([self._draw_appeal(rng), self._draw_appeal(rng)])
        self._product_effect = rng.normal(0, 0.35, (2, supply.products))

    def search(self, rng: np.random.Generator, visitors: Visitors, elapsed: Array) -> Searches:
        supply = self._supply
        queries = self._queries(rng, visitors)
        ad, worn = supply.running(self._match(rng, queries), elapsed[:, None])
        era = (elapsed >= self._shift_at).astype(np.int64)[:, None]
        key = queries.key[:, None]
        log_odds = (
            -2.9
            + self._appeal[era, ad]
            + self._product_effect[era, queries.product[:, None]]
            + self._relevance(queries, ad)
            + _MOTIVE_EFFECTS[queries.motive][:, None]
            + 0.25 * fixed_noise(self._salt, key)
            + 0.3 * fixed_noise(self._salt + 1, key, ad)
            - 0.25 * worn
        )
        misjudged = 0.5 * fixed_noise(self._salt + 2, key, ad)
        return Searches(queries.text, ad, log_odds, supply.log_bid[ad] + misjudged)

    def _draw_appeal(self, rng: np.random.Generator) -> Array:
        supply = self._supply
        levels = (
            (supply.advertiser, 0.3),
            (supply.campaign, 0.15),
            (supply.group, 0.15),
            (np.arange(len(supply.group)), 0.2),
        )
        phrase = rng.normal(0, 0.22, len(PHRASES))
        appeal = phrase[supply.phrases] + 0.5 * phrase[supply.second_phrases]
        for owner, spread in levels:
            appeal += rng.normal(0, spread, owner.max() + 1)[owner]
        return appeal

    def _queries(self, rng: np.random.Generator, visitors: Visitors) -> _Queries:
        """A query is a product and one of its wordings, both Zipf. Rarer wordings are longer."""
        supply, pages = self._supply, len(visitors.user)
        # Some searches repeat one of the visitor's own three.
        habit = np.where(rng.random(pages) < 0.2, rng.integers(3, size=pages), -1)
        popular, wordy, own_topic = (
            np.where(
                habit < 0, rng.random(pages), fixed_uniform(self._salt + n, visitors.user, habit)
            )
            for n in (3, 4, 5)
        )
        product = zipf_rank(popular, supply.products, 3)
        product += (own_topic < 0.3) * (visitors.interest - product % TOPIC_COUNT)
        wording = zipf_rank(wordy**1.5, _WORDINGS)
        detail = np.minimum(0.45 + 0.25 * np.log1p(wording), 1.3)
        seed = (fixed_uniform(self._salt + 6, product, wording) * 2**52).astype(np.int64)
        draws = (fixed_uniform(seed, n) for n in range(16))

        def says(share: float) -> Array:
            return next(draws) < share * detail

        attribute = supply.product_attributes[
            product, zipf_rank(next(draws), PRODUCT_ATTRIBUTES, 2)
        ]
        motive_word = (next(draws) * len(_BEFORE)).astype(np.int64)
        motive = motive_word // _WORDS_PER_MOTIVE
        after_word = motive * _WORDS_PER_MOTIVE + zipf_rank(next(draws), _WORDS_PER_MOTIVE, 4)
        brand = supply.brand_of(product, next(draws))
        rare = supply.rare_words.gather(zipf_rank(next(draws), len(supply.rare_words), 20))
        before, after, branded, specific = says(0.42), says(0.36), says(0.12), says(0.65)
        name = supply.product_names.gather(3 * product + zipf_rank(next(draws), 3))
        mistyped = pl.Series(says(0.08) & (wording > 3))
        text = words.sentence(
            only(_BEFORE.gather(motive_word), before),
            only(supply.brands.gather(brand), branded),
            only(ATTRIBUTES.gather(3 * attribute + zipf_rank(next(draws), 3)), specific),
            words.misspell(name, next(draws)).zip_with(mistyped, name),
            only(rare, says(0.38) & (wording > 3)),
            only(_AFTER.gather(after_word), after),
        )
        # Wordings that come out as one text are one query. Polars' own hash varies by release.
        return _Queries(
            text,
            np.array([xxhash.xxh3_64_intdigest(query.encode()) for query in text], np.uint64),
            product,
            np.where(specific, attribute, -1),
            np.where(before | after, motive, -1),
            np.where(branded, brand, -1),
        )

    def _match(self, rng: np.random.Generator, queries: _Queries) -> Array:
        """Ad slots of the query's product and of another in its topic, much the same each time."""
        supply, pages = self._supply, len(queries.key)
        place = fixed_uniform(self._salt + 7, queries.key)
        hop = 1 + zipf_rank(rng.random(pages), 3)
        related = (queries.product + TOPIC_COUNT * hop) % supply.products
        matches = []
        for product, count in ((queries.product, MIN_SLOTS), (related, _BROAD_MATCHES)):
            slots = supply.slots[product]
            first = zipf_rank(place, slots, 4) + rng.geometric(0.4, pages)
            run = (first[:, None] + np.arange(count)) % slots[:, None]
            matches.append(supply.first_slot[product][:, None] + run)
        return np.hstack(matches)

    def _relevance(self, queries: _Queries, ad: Array) -> Array:
        """Meaning counts, not spelling: a synonym or a typo suits an ad as well as its own word."""
        supply = self._supply
        product, attribute, motive, brand = (
            part[:, None]
            for part in (queries.product, queries.attribute, queries.motive, queries.brand)
        )
        substitute = -0.9 + 0.45 * fixed_noise(self._salt + 8, product, supply.product[ad])
        return (
            np.where(supply.product[ad] == product, 0, substitute)
            + (attribute >= 0) * np.where(supply.attribute[ad] == attribute, 0.5, -0.25)
            + (brand >= 0) * np.where(supply.advertiser[ad] == brand, 1.2, -0.4)
            + 0.4 * (supply.phrases[ad] // PHRASES_PER_MOTIVE == motive)
            + 0.2 * (supply.second_phrases[ad] // PHRASES_PER_MOTIVE == motive)
        )
