"""The parts of the demo that no other command has."""

from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError

EVENTS_FILE = "demo-events.jsonl.gz"
FEATURES = (
    "prediction:click_probability",
    "query_ad_stats:query_ad_coec",
    "query_ad_stats:query_ad_impressions",
    "advertiser_stats:advertiser_coec",
    "similarity:cosine_title",
)
_ADS = 8


class Page(NamedTuple):
    query: str
    user_id: str
    ads: list[dict[str, Any]]  # the likeliest click first


def claim_folder(folder: Path) -> Path:
    """Return the demo's events file. Refuse other folders: they may hold a real project."""
    events = folder / EVENTS_FILE
    if not events.exists() and folder.exists() and any(folder.iterdir()):
        raise ClickloomError(f"{folder} is not empty, and is not a demo. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    events.touch()
    return events


def ranked_page(project: Project) -> Page:
    """A common query with its commonest ads and user, as Feast serves them."""
    from feast import FeatureStore

    def commonest(rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
        counts = rows.drop_nulls(columns).group_by(columns, maintain_order=True).len()
        return counts.sort("len", descending=True, maintain_order=True).drop("len")

    with open_log(project.log) as log:
        rows = log.scan(IMPRESSIONS).select("query", "user_id", "ad_id", "title").collect()
    query = commonest(rows.filter(pl.col("query").str.contains(" ")), "query").item(0, 0)
    rows = rows.filter(query=query)
    user_id, ads = (
        commonest(rows, "user_id").item(0, 0),
        commonest(rows, "ad_id", "title").head(_ADS),
    )
    response = FeatureStore(str(project.folder)).get_online_features(
        features=list(FEATURES),
        entity_rows=[{"user_id": user_id, "query": query, "ad_id": ad} for ad in ads["ad_id"]],
    )
    served = pl.DataFrame(response.to_dict()).select(name.split(":")[1] for name in FEATURES)
    ranked = ads.hstack(served).sort("click_probability", descending=True)
    return Page(query, user_id, ranked.to_dicts())
