"""Times and sizes. A setting with a unit is the text the user wrote, and knows its value."""

import re
from datetime import UTC, datetime, timedelta

import humanfriendly

# humanfriendly goes by a size unit's first letter, and would read "1Gi" as 10**9 bytes.
_SIZE_UNIT = re.compile(r"b|[kmgtp]i?b|(kilo|mega|giga|tera|kibi|mebi|gibi|tebi)?bytes?", re.I)
_QUANTITY = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([A-Za-z]*)\s*")


def datetime_of(time_us: float) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=int(time_us))


class Duration(str):
    """Such as "30m" or "7d". "none" means no limit, and has the value 0."""

    @property
    def us(self) -> int:
        """Raises ValueError if the text is no duration, or could be read in two ways."""
        if self.lower() in ("none", "0"):
            return 0
        expected = f'Expected a value such as "30m", "12h" or "7d", got {self!r}'
        number, unit = _split(self, expected)
        if unit == "M":
            raise ValueError(
                f'{self!r} is ambiguous. Write "{number}m" for minutes, or '
                f'"{float(number) * 30:g}d" for months'
            )
        try:
            return round(humanfriendly.parse_timespan(number + unit) * 1e6)
        except (humanfriendly.InvalidTimespan, OverflowError) as error:
            raise ValueError(expected) from error


class Size(str):
    """Such as "512MiB"."""

    @property
    def bytes(self) -> int:
        """Raises ValueError if the text is no size, or could be read in two ways."""
        if self == "0":
            return 0
        expected = f'Expected a value such as "512MiB", got {self!r}'
        number, unit = _split(self, expected)
        if re.fullmatch("[kmgtp]i?", unit, re.I):
            prefix = number + unit[0].upper()
            raise ValueError(
                f'{self!r} is ambiguous. Write "{prefix}iB" for powers of 1,024, or "{prefix}B" '
                "for powers of 1,000"
            )
        if not _SIZE_UNIT.fullmatch(unit):
            raise ValueError(expected)
        return int(humanfriendly.parse_size(number + unit))


def _split(text: str, expected: str) -> tuple[str, str]:
    """The number and the unit."""
    if (found := _QUANTITY.fullmatch(text)) is None:
        raise ValueError(expected)
    if not found[2]:
        raise ValueError(f"{expected}, which is ambiguous with no unit")
    return found[1], found[2]
