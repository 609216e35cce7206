"""The [input] table: how the user's records are read."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from msgspec import Meta, field

from clickloom_featurestore.settings.section import Section
from clickloom_models.units import Duration

_SOME_DAY = datetime(2026, 3, 14, tzinfo=UTC)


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
    infer_clicks: Annotated[
        bool, Meta(description="Whether any record with no type and no position is a click")
    ] = False
    float_ids: Annotated[
        Literal["unknown", "number", "text"],
        Meta(description='Whether the text "101.0" is the id 101, or an id of its own'),
    ] = "unknown"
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
    time_format: Annotated[
        str | tuple[str, ...],
        Meta(description='Formats for `strptime` to try first, as in "%d %b %Y %Hh%M"'),
    ] = ()
    columns: Annotated[
        tuple[str, ...], Meta(description="The names of the columns, for a table with no header")
    ] = ()
    quote_escape: Annotated[
        Literal["unknown", "double", "backslash"],
        Meta(description="How a table writes a quote within a quoted cell"),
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

    @property
    def time_formats(self) -> tuple[str, ...]:
        formats = (self.time_format,) if isinstance(self.time_format, str) else self.time_format
        return tuple(filter(None, formats))

    def __post_init__(self) -> None:
        for form in self.time_formats:
            try:
                written = _SOME_DAY.strftime(form)
                has_date = datetime.strptime(written, form).date() == _SOME_DAY.date()
            except ValueError, re.PatternError:
                has_date = False
            if not has_date:
                raise ValueError('time_format must hold a date, as in "%d %b %Y %Hh%M"')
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
