"""Times and sizes. A setting with a unit is the text the user wrote, and knows its value."""

from datetime import UTC, datetime, timedelta

import humanfriendly


def datetime_of(time_us: float) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=int(time_us))


class Duration(str):
    """Such as "30m" or "7d". "none" means no limit, and has the value 0."""

    @property
    def us(self) -> int:
        return 0 if self.lower() == "none" else round(humanfriendly.parse_timespan(self) * 1e6)


class Size(str):
    """Such as "512MiB"."""

    @property
    def bytes(self) -> int:
        return int(humanfriendly.parse_size(self))
