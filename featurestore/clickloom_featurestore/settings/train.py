"""The [train] table: which rows the click model is fitted to, and when it is published."""

from typing import Annotated, Literal

from msgspec import Meta

from clickloom_featurestore.settings.section import Section
from clickloom_models.units import Duration, Size


class TrainSettings(Section, frozen=True):
    positions: Annotated[
        Literal["top", "all"], Meta(description="The impressions that the weights are fitted to")
    ] = "top"
    window: Annotated[
        Duration, Meta(description='How far back from the newest label to train; "none" for all')
    ] = Duration("30d")
    memory: Annotated[
        Size, Meta(description="For training rows; a window that holds more is sampled")
    ] = Size("1GiB")
    min_clicks: Annotated[
        int, Meta(description="With fewer clicks in the window, nothing is published", ge=60)
    ] = 100
    calibration_tolerance: Annotated[
        float,
        Meta(description="How far predicted clicks may be from observed, beyond chance", gt=0),
    ] = 0.15
    new_normal_after: Annotated[
        Duration, Meta(description='A collapsed click rate is believed after this; "none" never')
    ] = Duration("7d")
    keep: Annotated[int, Meta(description="How many model versions to keep", ge=1)] = 24
    score_every: Annotated[
        Duration, Meta(description='How often a schedule scores the live model; "none" at runs')
    ] = Duration("10m")
    checkpoint_lag: Annotated[
        Duration, Meta(description="An event later than this makes a run replay the whole log")
    ] = Duration("1h")
    checkpoint_rows: Annotated[
        int, Meta(description="The replay's checkpoint moves after this many impressions", ge=1)
    ] = 250_000

    def __post_init__(self) -> None:
        if self.memory.bytes < 1 << 22:
            raise ValueError("memory must be at least 4MiB")
