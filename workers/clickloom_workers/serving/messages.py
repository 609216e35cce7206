"""What a scoring request and its response hold. The OpenAPI document is made from these."""

from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct, defstruct, to_builtins

if TYPE_CHECKING:
    import polars as pl

MAX_TEXT_CHARACTERS = 4096
Text = Annotated[str, Meta(max_length=MAX_TEXT_CHARACTERS)]
Id = Text | int | None
Age = Annotated[float, Meta(description="Since the newest event that the features count")]


class Ad(Struct, forbid_unknown_fields=True, gc=False):
    """A candidate. The catalogue supplies what is left out of an ad that it knows."""

    ad_id: Id = None
    title: Text | None = None
    description: Text | None = None
    url: Text | None = None
    bid_term: Text | None = None
    ad_group_id: Id = None
    campaign_id: Id = None
    advertiser_id: Id = None
    bid: Annotated[float, Meta(ge=0, le=1e15, description="The most paid a click")] | None = None


class Request(Struct, forbid_unknown_fields=True, kw_only=True):
    ads: Annotated[list[Ad | Text | int], Meta(description="Ids, or ads with their fields")]
    query: Text | None = None
    user_id: Id = None
    geo: Text | None = None
    device: Text | None = None
    position: Annotated[int, Meta(ge=1, le=1_000_000, description="Where each would be shown")] = 1
    features: Annotated[bool, Meta(description="Return each ad's features")] = False
    explain: Annotated[bool, Meta(description="Return what drove each probability")] = False


def request_attributes(attributes: tuple[str, ...]) -> list[str]:
    return [name for name in attributes if name not in Request.__struct_fields__]


def request_type(attributes: tuple[str, ...]) -> type[Request]:
    """The request with the project's user attributes, named as in its events."""
    kind = Id | float | Annotated[list[Annotated[str, Meta(max_length=64)]], Meta(max_length=64)]
    fields: list[Any] = [(name, kind, None) for name in request_attributes(attributes)]
    return defstruct("ScoreRequest", fields, bases=(Request,), kw_only=True)  # type: ignore[return-value]


class Explanation(Struct):
    """`base` and the contributions add up to the log odds. The largest effect comes first."""

    base: float
    contributions: dict[str, float]


class ScoredAd(Struct, omit_defaults=True, repr_omit_defaults=True):
    ad_id: str | None
    click_probability: float
    rank: Annotated[int, Meta(description="With bids: from 1")] | None = None
    cost_per_click: Annotated[float, Meta(description="With bids: the second price")] | None = None
    features: dict[str, float | None] | None = None
    explanation: Explanation | None = None


class Scores(Struct, omit_defaults=True, repr_omit_defaults=True):
    model_version: int
    data_age_seconds: Age
    ads: Annotated[list[ScoredAd], Meta(description="In the request's order")]
    order: (
        Annotated[list[int], Meta(description="With bids: places in `ads`, the winner first")]
        | None
    ) = None

    def to_frame(self) -> pl.DataFrame:
        """One row an ad, in the request's order. `features` and `explanation` are structs."""
        import polars as pl

        return pl.DataFrame(to_builtins(self.ads), infer_schema_length=None)


class Ready(Struct, tag_field="status", tag="ready"):
    model_version: int
    data_age_seconds: Age


class Problem(Struct):
    error: str
