"""From searches to a log: the clock, the auction, position bias and click delays."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl

from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_workers.simulator.people import People, Visitors
from clickloom_workers.simulator.words import ids

START = datetime(2026, 3, 1, tzinfo=UTC)
# The chance that each position is looked at, and the share of pages that end there.
EXAMINATION = np.array([1.0, 0.62, 0.44, 0.33, 0.25, 0.2])
_PAGE_SIZE_SHARES = (0.14, 0.2, 0.26, 0.22, 0.1, 0.08)
# The draws depend on it: another size gives another log.
_CHUNK_IMPRESSIONS = 100_000
_HOUR_MS = 3_600_000
_TIME = pl.Datetime("ms", "UTC")


@dataclass(frozen=True, slots=True)
class Chunk:
    """A period of the log. A click is in the chunk of its own timestamp, not its impression's."""

    impressions: pl.DataFrame
    clicks: pl.DataFrame


@dataclass(frozen=True, slots=True)
class Searches:
    """A query for each page, and arrays of pages by candidates. A page's candidates differ."""

    query: pl.Series
    ad: Array
    # Of a click by an average visitor who looks at the ad.
    log_odds: Array
    # What the auction adds to the log odds before it ranks: bids, and its own errors.
    auction_offset: Array


@dataclass(frozen=True, slots=True)
class Inventory:
    """One row an ad: `ad_id` and AD_FIELDS as logged, and what people's tastes attach to."""

    fields: pl.DataFrame
    topic: Array
    advertiser: Array


class Traffic(ABC):
    """A log of exactly `impressions` rows. A subclass says what is searched for and on offer."""

    inventory: Inventory
    people: People

    def __init__(self, impressions: int, seed: int, days: float, start: datetime) -> None:
        if impressions < 1 or seed < 0 or not 0 < days <= 3650:
            raise ClickloomError(
                f"Cannot simulate {impressions} impressions over {days} days with seed {seed}. "
                "Give 1 or more impressions, above 0 and at most 3650 days, and a seed from 0."
            )
        self.impressions = impressions
        self.seed = seed
        self._start_ms = round(start.replace(tzinfo=start.tzinfo or UTC).timestamp() * 1000)
        self._span_ms = days * 24 * _HOUR_MS

    @abstractmethod
    def search(self, rng: np.random.Generator, visitors: Visitors, elapsed: Array) -> Searches:
        """`elapsed` is each page's time, as a fraction of the span."""

    def chunks(self) -> Iterator[Chunk]:
        """The log in time order, the same on every call."""
        rng = np.random.default_rng([self.seed, 1])
        waiting: list[pl.DataFrame] = []
        for first in range(0, self.impressions, _CHUNK_IMPRESSIONS):
            end = min(first + _CHUNK_IMPRESSIONS, self.impressions)
            impressions = self._impressions(rng, first, end)
            clicks = pl.concat([*waiting, clicks_of(impressions)]).sort(
                "timestamp", maintain_order=True
            )
            due = len(clicks)
            if end < self.impressions:
                due = int((clicks["timestamp"] <= impressions["timestamp"][-1]).sum())
            waiting = [clicks.slice(due)]
            yield Chunk(impressions, clicks.head(due))

    def _elapsed(self, share: Array) -> Array:
        """When each share of the traffic has passed: afternoons are busy, weekends less so."""
        grid = np.linspace(0, 1, 8193)
        hours = (self._start_ms + grid * self._span_ms) / _HOUR_MS
        volume = (1 + 0.6 * np.cos((hours - 20) * np.pi / 12)) * (1 - 0.15 * _is_weekend(hours))
        passed = np.cumsum(volume) - volume[0]
        return np.interp(share, passed / passed[-1], grid)

    def _impressions(self, rng: np.random.Generator, first: int, end: int) -> pl.DataFrame:
        count = end - first
        sizes = 1 + rng.choice(len(EXAMINATION), count, p=_PAGE_SIZE_SHARES)
        page = np.repeat(np.arange(count), sizes)[:count]
        page_start = np.cumsum(sizes) - sizes
        slot = np.arange(count) - page_start[page]
        pages = int(page[-1]) + 1

        elapsed = self._elapsed(np.sort(rng.uniform(first, end, pages)) / self.impressions)
        visitors = self.people.visit(rng, pages)
        searches = self.search(rng, visitors, elapsed)
        score = searches.log_odds + searches.auction_offset + rng.normal(0, 0.4, searches.ad.shape)
        winner = np.argsort(-score, axis=1)[page, slot]
        ad = searches.ad[page, winner]

        time_ms = self._start_ms + (elapsed * self._span_ms).astype(np.int64)[page]
        hours = time_ms / _HOUR_MS
        inventory = self.inventory
        log_odds = (
            searches.log_odds[page, winner]
            + self.people.log_odds(visitors, page, inventory.topic[ad], inventory.advertiser[ad])
            + 0.15 * np.cos((hours - 1) * np.pi / 12)
            + 0.08 * _is_weekend(hours)
        )
        probability = EXAMINATION[slot] / (1 + np.exp(-log_odds))
        clicked = pl.Series(rng.random(count) < probability)
        click_time = pl.Series(time_ms + _click_delays_ms(rng, count)).set(~clicked, None)
        shown = {
            "impression_id": ids("i", np.arange(first, end)),
            "request_id": ids("r", first + page_start[:pages]).gather(page),
            "timestamp": pl.Series(time_ms).cast(_TIME),
            "position": (slot + 1).astype(np.int32),
            "query": searches.query.gather(page),
        }
        return (
            pl.DataFrame(shown)
            .hstack(visitors.fields[page])
            .hstack(inventory.fields[ad])
            .with_columns(true_probability=probability, click_timestamp=click_time.cast(_TIME))
        )


def clicks_of(impressions: pl.DataFrame) -> pl.DataFrame:
    clicked = impressions.drop_nulls("click_timestamp")
    return clicked.select("impression_id", "request_id", "ad_id", timestamp="click_timestamp")


def _is_weekend(unix_hours: Array) -> Array:
    return (unix_hours // 24 + 3) % 7 >= 5


def _click_delays_ms(rng: np.random.Generator, count: int) -> Array:
    """Most clicks take seconds. One in twenty comes from a tab that was left open."""
    median_ms = np.where(rng.random(count) < 0.05, 900_000, 9_000)
    return (300 + np.minimum(median_ms * rng.lognormal(0, 1.1, count), 12 * _HOUR_MS)).astype(int)
