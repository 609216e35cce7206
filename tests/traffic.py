"""Plain traffic, for tests that need a given rate."""

import numpy as np

START_MS, HOUR_MS = 1_772_323_200_000, 3_600_000


def spread(tag, start_hour, stop_hour, count, **fields):
    """Evenly spaced impressions of many users."""
    times_ms = START_MS + HOUR_MS * np.linspace(start_hour, stop_hour, count, endpoint=False)
    shared = {"type": "impression", "ad_id": "a", "position": 1} | fields
    return [
        shared | {"impression_id": f"{tag}{n}", "timestamp": int(at), "user_id": f"u{n % 97}"}
        for n, at in enumerate(times_ms)
    ]
