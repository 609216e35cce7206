"""The [train] table: which rows the click model is fitted to."""

from typing import Annotated, Literal

from msgspec import Meta

from clickloom_featurestore.section import Section


class TrainSettings(Section, frozen=True):
    positions: Annotated[
        Literal["top", "all"], Meta(description="The impressions that the weights are fitted to")
    ] = "top"
