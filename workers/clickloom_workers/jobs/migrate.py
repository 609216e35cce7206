"""Migrating a project's state, with no events to read."""

from clickloom_featurestore.project import Project
from clickloom_workers.maintenance.migrate import recover


def migrate_project(project: Project) -> tuple[int, int]:
    """Returns the state's format before and after."""
    with project.writer_lock():
        before = project.manifest()
        if before.fingerprint:  # else there is no state
            recover(project)
        return before.format, project.manifest().format
