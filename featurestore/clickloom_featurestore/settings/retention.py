"""The [retention] table. By default nothing is deleted."""

from typing import Annotated

from msgspec import Meta

from clickloom_featurestore.settings.section import Section
from clickloom_models.units import Duration


class RetentionSettings(Section, frozen=True):
    log: Annotated[
        Duration,
        Meta(description='Event time for which rows, ids and matrix snapshots stay; "none" always'),
    ] = Duration("none")
    dead_letters: Annotated[
        Duration, Meta(description='How long a record stays after its rejection; "none" always')
    ] = Duration("none")

    def __post_init__(self) -> None:
        for name in ("log", "dead_letters"):
            if (kept := getattr(self, name)).lower() != "none" and kept.us < 3_600_000_000:
                raise ValueError(f'{name} must be at least "1h", or "none"')
