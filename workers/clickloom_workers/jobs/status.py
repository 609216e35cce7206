"""A project's health, from its small files alone: no numerical library is loaded."""

from datetime import UTC, datetime
from typing import Any

from msgspec.structs import asdict

from clickloom_featurestore.project import Project
from clickloom_featurestore.registry import Registry


def status(project: Project) -> dict[str, Any]:
    manifest = project.manifest()
    newest = datetime.fromtimestamp(manifest.newest_us / 1e6, UTC) if manifest.newest_us else None
    return asdict(manifest.tallies) | {
        "newest_event": newest,
        "model_version": Registry(project.models).live_version(),
    }
