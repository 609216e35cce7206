"""Real text with simulated clicks: films as ads, and their tags as queries.

The films are those of Metarank's RankLens (github.com/metarank/ranklens, CC BY-SA 4.0), with
details from TMDB and MovieLens. Benchmark figures are comparable only while a seed gives the same
clicks. A test pins them.
"""

import gzip
import json
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_workers.simulator.people import People, Visitors
from clickloom_workers.simulator.traffic import START, Inventory, Searches, Traffic

Film = dict[str, Any]
_MIN_FILMS_PER_TAG = 3
_NEW_SHARE = 0.4
# A tag retrieves this many old and new films, and a page's auction sees some of those released.
_OLD_MATCHES, _NEW_MATCHES, _CANDIDATES = 36, 24, 12


class Films(Traffic):
    """`folder` holds RankLens's metarank.jsonl.gz. The latest 40% of films arrive over the span."""

    def __init__(
        self,
        folder: Path | str,
        impressions: int,
        seed: int = 0,
        *,
        days: float = 28,
        start: datetime = START,
    ) -> None:
        super().__init__(impressions, seed, days, start)
        rng = np.random.default_rng([seed, 0])
        films = _read_films(Path(folder) / "metarank.jsonl.gz")
        uses = Counter(tag for film in films for tag in set(film["tags"]))
        tags = sorted(tag for tag, count in uses.items() if count >= _MIN_FILMS_PER_TAG)
        genres = sorted({genre for film in films for genre in film["genres"]})
        tagged = _membership(films, "tags", tags)
        relevance = _relevance(tagged, _membership(films, "genres", genres))

        self.inventory = _inventory(films, genres)
        self.people = People(rng, impressions, genres)
        self._tags = pl.Series(tags)
        demand = tagged.sum(axis=0) * rng.lognormal(0, 0.8, len(tags))
        self._demand = demand / demand.sum()

        old = round(len(films) * (1 - _NEW_SHARE))
        self._arrival = np.concatenate([np.zeros(old), np.sort(rng.random(len(films) - old))])
        # Retrieval errs, so that pages hold poor matches too.
        order = -(relevance + rng.normal(0, 0.5, relevance.shape))
        self._matches = np.hstack(
            [
                order[:, :old].argsort(axis=1)[:, :_OLD_MATCHES],
                order[:, old:].argsort(axis=1)[:, :_NEW_MATCHES] + old,
            ]
        )
        shape = self._matches.shape
        appeal = (
            0.2 * _standardized(np.array([film["vote_avg"] for film in films]))
            + 0.25 * _standardized(np.log1p([film["vote_cnt"] for film in films]))
            + rng.normal(0, 0.25, len(films))
        )
        self._log_odds = (
            -4.3
            + np.take_along_axis(relevance, self._matches, axis=1)
            + appeal[self._matches]
            + rng.normal(0, 0.35, (len(tags), 1))
            + rng.normal(0, 0.3, shape)
        )
        log_bid = rng.normal(0, 0.5, len(films))
        self._auction_offset = log_bid[self._matches] + rng.normal(0, 0.5, shape)

    def search(self, rng: np.random.Generator, visitors: Visitors, elapsed: Array) -> Searches:
        tag = rng.choice(len(self._tags), len(elapsed), p=self._demand)
        unreleased = self._arrival[self._matches[tag]] > elapsed[:, None]
        entrants = (rng.random(unreleased.shape) + unreleased).argsort(axis=1)[:, :_CANDIDATES]
        pair = (tag[:, None], entrants)
        return Searches(
            self._tags.gather(tag),
            self._matches[pair],
            self._log_odds[pair],
            self._auction_offset[pair],
        )


def _read_films(path: Path) -> list[Film]:
    """In order of release."""
    try:
        with gzip.open(path) as lines:
            items = [event for event in map(json.loads, lines) if event["event"] == "item"]
    except OSError as error:
        raise ClickloomError(
            f"Cannot read {path}: {error}. Give the folder that holds RankLens's events."
        ) from error
    films = [
        {"id": item["item"], **{field["name"]: field["value"] for field in item["fields"]}}
        for item in items
    ]
    return sorted(films, key=lambda film: (film["release_date"], film["id"]))


def _membership(films: list[Film], field: str, names: list[str]) -> Array:
    """Films by names, 1 where the film lists the name."""
    listed = [set(film[field]) for film in films]
    return np.array([[name in own for name in names] for own in listed], np.float64)


def _relevance(tagged: Array, genres: Array) -> Array:
    """Tags by films, in log odds: the tag itself, the tags it goes with, and its usual genres."""
    together = tagged.T @ tagged
    np.fill_diagonal(together, 0)
    by_tags = _cosines(together, tagged)
    by_genres = _cosines(tagged.T @ genres, genres)
    return 1.0 * tagged.T + 1.5 * by_tags + 1.2 * by_genres


def _cosines(left: Array, right: Array) -> Array:
    lengths = np.outer(np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=1))
    return left @ right.T / np.maximum(lengths, 1)


def _standardized(values: Array) -> Array:
    return (values - values.mean()) / values.std()


def _inventory(films: list[Film], genres: list[str]) -> Inventory:
    """The director is the advertiser. No field gives away a film's tags."""
    names = ("id", "title", "description", "director")
    table = pl.DataFrame({name: [film[name] for film in films] for name in names})
    genre = pl.Series([film["genres"][0] for film in films])
    slug = pl.col("title").str.to_lowercase().str.replace_all(r"\W+", "-").str.strip_chars("-")
    fields = table.select(
        ad_id="id",
        title="title",
        description="description",
        url="films.example/" + slug,
        bid_term=genre,
        ad_group_id="g" + pl.col("id"),
        campaign_id=pl.col("director") + "/" + genre,
        advertiser_id="director",
    )
    topic = np.array([genres.index(name) for name in genre])
    return Inventory(fields, topic, table["director"].rank("dense").to_numpy())
