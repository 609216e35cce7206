"""Whether a host should be sent lookups."""

from clickloom_workers.monitoring.checks import run_checks
from clickloom_workers.monitoring.vitals import Vitals

# Lookups work through these problems, and most would take every replica out of service at once.
_TOLERATED = ("worker", "clicks", "model", "training", "quality")


def why_unready(vitals: Vitals) -> str | None:
    for check in run_checks(vitals):
        if check.level == "problem" and check.part not in _TOLERATED:
            return check.message
    if (beat := vitals.worker) is None:
        return "No worker has started here."
    if beat.state != "running":
        return f"The worker's state is {beat.state}."
    if not vitals.event_counts.impressions:
        return "No impressions have been counted."
    if not beat.has_caught_up:
        return "The worker has not caught up with its input since it started."
    return None
