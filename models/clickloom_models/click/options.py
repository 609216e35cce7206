"""The [model] table: what the click model is made of, and how it is fitted."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

MAX_BINS = 64
MAX_POSITION = 64  # Deeper positions share its click rate.

CONJUNCTIONS = (
    ("query_ad_coec", "user_coec"),
    ("query_coec", "ad_coec"),
    ("query_ad_expected_clicks", "ad_coec"),
    ("query_ad_expected_clicks", "cosine_sum"),
    ("position", "device"),
)

PARENTS = {
    "campaign": "advertiser",
    "ad_group": "campaign",
    "ad": "ad_group",
    "query_advertiser": "query",
    "query_campaign": "query_advertiser",
    "query_ad_group": "query_campaign",
    "query_ad": "query_ad_group",
    "user_query": "user",
    "user_advertiser": "user",
    "user_ad": "user_advertiser",
}

_Strength = Annotated[float, Meta(ge=0, le=1e9)]
_Rate = Annotated[float, Meta(gt=0, le=1)]


class ModelOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    exclude: Annotated[
        tuple[str, ...], Meta(description='Features to leave out, as patterns such as "user_*"')
    ] = ()
    bins: Annotated[
        int, Meta(description="Bins for a feature, by k-means on its log", ge=2, le=MAX_BINS)
    ] = 32
    similarity_bins: Annotated[
        int, Meta(description="Bins for an embedding similarity", ge=2, le=MAX_BINS)
    ] = 50
    raw_counts: Annotated[
        bool, Meta(description="Weigh every family's impressions and clicks, not only users'")
    ] = False
    context: Annotated[
        bool, Meta(description="Use hour, weekday, geo, device and the user's attributes")
    ] = True
    conjunctions: Annotated[
        tuple[tuple[str, str], ...],
        Meta(description="Pairs of features whose bins are crossed", max_length=256),
    ] = CONJUNCTIONS
    evidence_conjunctions: Annotated[
        bool, Meta(description="Cross each COEC with its expected clicks")
    ] = True
    parents: Annotated[
        dict[str, str], Meta(description="The family that each family's COEC is smoothed toward")
    ] = field(default_factory=lambda: dict(PARENTS))
    parent_clicks: Annotated[
        float,
        Meta(description="A parent's weight in expected clicks; 0 for no smoothing", ge=0, le=1e9),
    ] = 4.0
    exposures: Annotated[
        tuple[str, ...],
        Meta(description="Families whose expected clicks per impression show how high they stood"),
    ] = ("ad", "ad_group", "advertiser", "query_ad", "query_ad_group", "query_advertiser")
    user_min_impressions: Annotated[
        int, Meta(description="User features are missing below this many impressions", ge=0)
    ] = 0
    ucoec: Annotated[
        bool, Meta(description="Compare a user's CTR with that of users who saw as many ads")
    ] = True
    segments: Annotated[
        int, Meta(description="Groups each of users, queries and ads; 0 for none", ge=0, le=256)
    ] = 8
    segment_entries: Annotated[
        int, Meta(description="The most entries that a segment table keeps", ge=1, le=10_000_000)
    ] = 100_000
    trend: Annotated[
        bool, Meta(description="Start the weights from smooth curves across each feature's bins")
    ] = True
    trees: Annotated[
        int, Meta(description="The most trees whose leaves are conjunctions", ge=0, le=500)
    ] = 60
    tree_depth: Annotated[
        int, Meta(description="The most features that a leaf conjoins", ge=1, le=7)
    ] = 4
    tree_rows: Annotated[
        int, Meta(description="The most rows that the trees are grown on", ge=1000)
    ] = 200_000
    affinity_factors: Annotated[
        int, Meta(description="Latent factors for frequent users and ads; 0 for none", ge=0, le=16)
    ] = 5
    selection: Annotated[
        bool, Meta(description="Leave out features whose bins differ no more than by chance")
    ] = True
    l1: Annotated[
        tuple[_Strength, ...],
        Meta(description="L1 strengths to choose from", min_length=1, max_length=16),
    ] = (32.0, 128.0)
    learning_rates: Annotated[
        tuple[_Rate, ...],
        Meta(description="FTRL learning rates to choose from", min_length=1, max_length=16),
    ] = (0.003, 0.02)
    validation_share: Annotated[
        float, Meta(description="The newest rows, on which those are chosen", ge=0.01, le=0.5)
    ] = 0.2

    def __post_init__(self) -> None:
        for family in self.parents:
            ancestor = family
            for _ in self.parents:
                ancestor = self.parents.get(ancestor, "")
                if ancestor == family:
                    raise ValueError(f"parents makes {family!r} its own ancestor")


PAPER: dict[str, Any] = {
    "evidence_conjunctions": False,
    "parent_clicks": 0.0,
    "user_min_impressions": 100,
    "exclude": ("ad_recent_*",),
    "affinity_factors": 0,
    "raw_counts": True,
    "trend": False,
    "trees": 0,
    "bins": 16,
    "exposures": (),
    "l1": (0.5, 2.0, 8.0, 32.0),
    "learning_rates": (0.005, 0.015, 0.05),
}
