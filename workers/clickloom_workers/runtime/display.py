"""Text and times as people are shown them."""

from clickloom_models.units import datetime_of


def printable(text: str) -> str:
    """Control characters as escapes, so that users' text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def moment(time_us: float) -> str:
    return f"{datetime_of(time_us):%Y-%m-%d %H:%M} UTC"
