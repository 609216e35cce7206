"""A project's health, quickly: no numerical library is loaded."""

from datetime import UTC, datetime
from typing import Any

from msgspec.structs import asdict

from clickloom_featurestore.project import Project
from clickloom_workers.monitoring.checks import run_checks, verdict
from clickloom_workers.monitoring.vitals import read_vitals

_VERIFIED_BYTES = 16 << 20  # of each part of the state; more would make it slow


def status(project: Project) -> dict[str, Any]:
    vitals = read_vitals(project, _VERIFIED_BYTES)
    checks, newest_s = run_checks(vitals), vitals.newest_us / 1e6
    return asdict(vitals.event_counts) | {
        "newest_event": datetime.fromtimestamp(newest_s, UTC) if newest_s else None,
        "model_version": vitals.version,
        "health": verdict(checks)[0],
        "checks": checks,
        "worker": vitals.worker,
        "live_quality": vitals.quality,
    }
