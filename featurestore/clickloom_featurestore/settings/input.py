"""The [input] table: how the user's records are read."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from msgspec import Meta, field

from clickloom_featurestore.settings.section import Section
from clickloom_models.units import Duration


class InputSettings(Section, frozen=True):
    format: Annotated[
        Literal["clickloom", "metarank", "ubi"], Meta(description="The layout of the records")
    ] = "clickloom"
    fields: Annotated[
        dict[str, str | tuple[str, ...]],
        Meta(description='Our field name to yours, as in ad_id = "item.sku"'),
    ] = field(default_factory=dict)
    types: Annotated[
        dict[Literal["impression", "request", "click", "ad"], str | tuple[str, ...]],
        Meta(description='Our event type to yours, as in click = ["tap", "open"]'),
    ] = field(default_factory=dict)
    click_files: Annotated[
        tuple[str, ...], Meta(description="Files in which a record with no type is a click")
    ] = ("clicks.*", "clicks-*", "clicks_*")
    first_position: Annotated[
        Literal[0, 1, "format"],
        Meta(description='The number of the top position; "format" is 0 for ubi, otherwise 1'),
    ] = "format"
    time_zone: Annotated[
        str, Meta(description='The zone of times that name none, as in "Europe/Paris"')
    ] = "UTC"
    date_order: Annotated[
        Literal["unknown", "dmy", "mdy", "ymd"],
        Meta(description="How to read a date like 03/04/2026"),
    ] = "unknown"
    encoding: Annotated[
        str, Meta(description='Of files with no byte-order mark, as in "cp1252"')
    ] = "utf-8"
    click_delay: Annotated[
        Duration, Meta(description="How long after a row marked as clicked its click comes")
    ] = Duration("10s")
    repeats: Annotated[
        Literal["refuse", "count"],
        Meta(description="For rows with no id that equal those of another file"),
    ] = "refuse"
    max_gap: Annotated[
        Duration,
        Meta(description='Impressions this far past the rest are outliers, if few; or "none"'),
    ] = Duration("6h")
    max_outliers: Annotated[
        int, Meta(ge=1, description="How many impressions past `max_gap` still count as few")
    ] = 100

    def __post_init__(self) -> None:
        try:
            ZoneInfo(self.time_zone)
        except KeyError, ValueError, OSError:
            raise ValueError('time_zone must be an IANA name, such as "Europe/Paris"') from None
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError('encoding must name a text encoding, such as "cp1252"') from None
        if self.click_delay.us < 0:
            raise ValueError('click_delay must be a length of time, such as "10s"')
