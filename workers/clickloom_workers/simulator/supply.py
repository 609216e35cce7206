"""What the market sells: products, their advertisers, and ads that come and go."""

import numpy as np
import polars as pl

from clickloom_models.jit import Array
from clickloom_workers.simulator import words
from clickloom_workers.simulator.draws import zipf_rank
from clickloom_workers.simulator.traffic import Inventory
from clickloom_workers.simulator.words import ids, only, pick, sentence

TOPIC_COUNT = len(words.TOPICS)
ATTRIBUTES = words.synonyms(words.ATTRIBUTES.split(","))
PHRASES = pl.Series([phrase for *_, phrases in words.MOTIVES for phrase in phrases.split("/")])
PHRASES_PER_MOTIVE = len(PHRASES) // len(words.MOTIVES)
PRODUCT_ATTRIBUTES = 5
MIN_SLOTS = 8
_GENERATIONS = 3


class Supply:
    """A product has ad slots, two to an ad group. In each slot a new ad may replace the last.

    Products are numbered by popularity, and product p belongs to topic p % TOPIC_COUNT.
    """

    def __init__(self, rng: np.random.Generator, impressions: int) -> None:
        scale = min(impressions, 100_000_000) ** 0.7
        self.products_per_topic = max(4, round(scale / 40 / TOPIC_COUNT))
        self.products = self.products_per_topic * TOPIC_COUNT
        self._advertisers_per_topic = max(4, round(scale / 25 / TOPIC_COUNT))
        self.advertisers = self._advertisers_per_topic * TOPIC_COUNT
        self._name(rng, rare_words=max(500, round(3 * scale)))
        attributes = rng.random((self.products, len(ATTRIBUTES) // 3)).argsort(axis=1)
        self.product_attributes = attributes[:, :PRODUCT_ATTRIBUTES]

        demand = np.sqrt(self.products / np.arange(1, self.products + 1))
        self.slots = MIN_SLOTS + 2 * np.round(2 * demand).astype(np.int64)
        self.first_slot = np.cumsum(self.slots) - self.slots
        self._turnover = rng.uniform(0, _GENERATIONS - 1, self.slots.sum())
        self._phase = rng.random(self.slots.sum())

        self.product = np.repeat(np.arange(self.products), self.slots * _GENERATIONS)
        count = len(self.product)
        self.group = np.arange(count) // (2 * _GENERATIONS)
        groups = count // (2 * _GENERATIONS)
        topic = self.product % TOPIC_COUNT
        rank = zipf_rank(rng.random(groups), self._advertisers_per_topic, 2)
        self.advertiser = rank[self.group] * TOPIC_COUNT + topic
        self.campaign = self.advertiser * 4 + self.product // TOPIC_COUNT % 4
        choice = zipf_rank(rng.random(groups), PRODUCT_ATTRIBUTES, 2)
        self.attribute = self.product_attributes[self.product, choice[self.group]]
        self.phrases = rng.integers(len(PHRASES), size=count)
        self.second_phrases = (self.phrases + rng.integers(1, len(PHRASES), count)) % len(PHRASES)
        self.log_bid = rng.normal(0, 0.5, groups)[self.group]
        self.inventory = Inventory(self._write_ads(rng), topic, self.advertiser)

    def running(self, slot: Array, elapsed: Array) -> tuple[Array, Array]:
        """The ad in each slot, and how much of its run is over."""
        generation, worn = np.divmod(self._phase[slot] + elapsed * self._turnover[slot], 1)
        return slot * _GENERATIONS + generation.astype(np.int64), worn

    def brand_of(self, product: Array, uniform: Array) -> Array:
        """An advertiser that sells the product."""
        slot = self.first_slot[product] + zipf_rank(uniform, self.slots[product])
        return self.advertiser[slot * _GENERATIONS]

    def _name(self, rng: np.random.Generator, rare_words: int) -> None:
        by_topic = [names.split(",") for names in words.TOPICS.values()]
        english = words.synonyms([name for rank in zip(*by_topic, strict=True) for name in rank])
        coined = words.coin(rng, self.advertisers + rare_words + 3 * self.products)
        self.brands = coined.head(self.advertisers)
        self.rare_words = coined.slice(self.advertisers, rare_words)
        self.product_names = pl.concat([english, coined.slice(self.advertisers + rare_words)])

    def _write_ads(self, rng: np.random.Generator) -> pl.DataFrame:
        count = len(self.product)

        def sometimes(part: pl.Series, share: float) -> pl.Series:
            return only(part, rng.random(count) < share)

        def worded(names: pl.Series, synonym_group: Array) -> pl.Series:
            return names.gather(3 * synonym_group + zipf_rank(rng.random(count), 3))

        def rare() -> pl.Series:
            return self.rare_words.gather(zipf_rank(rng.random(count), len(self.rare_words), 20))

        brand = self.brands.gather(self.advertiser)
        product = self.product_names.gather(3 * self.product)
        title = sentence(
            sometimes(brand, 0.8),
            sometimes(rare(), 0.8),
            worded(ATTRIBUTES, self.attribute),
            worded(self.product_names, self.product),
            sometimes(pick(rng, words.SHOPS, count), 0.65),
            PHRASES.gather(self.phrases),
        )
        description = sentence(
            pick(rng, words.VERBS, count),
            sometimes(worded(ATTRIBUTES, self.attribute), 0.75),
            sometimes(rare(), 0.65),
            worded(self.product_names, self.product),
            sometimes(ids("from $", zipf_rank(rng.random(count), 400, 20) + 4) + ".99", 0.5),
            sometimes("at " + brand + ".example", 0.45),
            sometimes(pick(rng, "today/now/here/for less/and more", count), 0.78),
        )
        return pl.DataFrame(
            {
                "ad_id": ids("a", np.arange(count)),
                "title": title.str.to_titlecase(),
                "description": description
                + ". "
                + PHRASES.gather(self.second_phrases).str.to_titlecase(),
                "url": brand + ".example/" + product.str.replace_all(" ", "-"),
                "bid_term": sentence(
                    only(ATTRIBUTES.gather(3 * self.attribute), self.group % 3 > 0), product
                ),
                "ad_group_id": ids("g", self.group),
                "campaign_id": ids("c", self.campaign),
                "advertiser_id": ids("v", self.advertiser),
            }
        )
