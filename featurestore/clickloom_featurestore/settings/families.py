"""The fields of an impression, and the families of counters kept over them."""

from clickloom_featurestore.settings.section import Section
from clickloom_models.units import Duration

AD_FIELDS = (
    "title",
    "description",
    "url",
    "bid_term",
    "ad_group_id",
    "campaign_id",
    "advertiser_id",
)
CONTEXT_FIELDS = ("geo", "device")
ATTRIBUTES = ("age", "gender", "marital_status", "interests", "occupation")


class Family(Section, frozen=True):
    """Counters for each combination of these fields. No half-life means `counters.half_life`."""

    fields: tuple[str, ...]
    half_life: Duration | None = None
    ctr_by_position: bool = False


def text_fields(attributes: tuple[str, ...]) -> tuple[str, ...]:
    """Every text column of an impression."""
    ids = ("impression_id", "request_id", "query", "user_id", "ad_id")
    return (*ids, *AD_FIELDS, *CONTEXT_FIELDS, *attributes)


def hashed_fields(attributes: tuple[str, ...]) -> tuple[str, ...]:
    """The fields that families are made of. An age counts by its band."""
    banded = ("age_band" if name == "age" else name for name in attributes)
    return ("query", "user_id", "ad_id", *AD_FIELDS, *CONTEXT_FIELDS, *banded)


# Where things lie among the hashed fields.
QUERY, USER, AD = 0, 1, 2
AD_PART = slice(3, 3 + len(AD_FIELDS))
PROFILE_PART = slice(AD_PART.stop, None)

_AD_LEVELS = {
    "ad": "ad_id",
    "url": "url",
    "bid_term": "bid_term",
    "ad_group": "ad_group_id",
    "campaign": "campaign_id",
    "advertiser": "advertiser_id",
}

DEFAULT_FAMILIES: dict[str, Family | tuple[str, ...]] = {
    "query": ("query",),
    **{name: (field,) for name, field in _AD_LEVELS.items()},
    **{f"query_{name}": ("query", field) for name, field in _AD_LEVELS.items()},
    "query_ad": Family(fields=("query", "ad_id"), ctr_by_position=True),
    "user": ("user_id",),
    "user_query": ("user_id", "query"),
    "user_ad": ("user_id", "ad_id"),
    "user_advertiser": ("user_id", "advertiser_id"),
    "user_url": ("user_id", "url"),
    "user_query_url": ("user_id", "query", "url"),
    "demographic": ("age_band", "gender"),
    "demographic_query": ("age_band", "gender", "query"),
    "demographic_advertiser": ("age_band", "gender", "advertiser_id"),
    "demographic_bid_term": ("age_band", "gender", "bid_term"),
    "interests_advertiser": ("interests", "advertiser_id"),
    "ad_recent": Family(fields=("ad_id",), half_life=Duration("2d")),
}
