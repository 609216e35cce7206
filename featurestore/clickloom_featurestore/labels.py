"""Which of the log's labels can be trusted. Reading this loads no numerical library."""

from clickloom_featurestore.log.manifest import (
    CLICKS,
    IMPRESSIONS,
    ClickOutage,
    Labels,
    Manifest,
    read_manifest,
)
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.atomic_files import read_hint

FORMAT_1_FILE = "labels.json"
_LAST_MINUTES_US = 120_000_000  # an outage takes in the minute before its first


def click_outage(labels: Labels, manifest: Manifest) -> ClickOutage | None:
    """The ongoing one, unless the log merely ends before its last minute's clicks have come."""
    if (outage := labels.outage) is None:
        return None
    shown_us, clicked_us = (
        max((min(s.max_us, manifest.newest_us) for s in manifest.table(table).segments), default=0)
        for table in (IMPRESSIONS, CLICKS)
    )
    return None if shown_us - _LAST_MINUTES_US < outage.start_us <= clicked_us else outage


def read_labels(project: Project) -> Labels:
    """As of the last commit. Read this before opening the log, which is then no older."""
    if (manifest := read_manifest(project.log)).format > 1:
        return manifest.labels
    return read_hint(project.state / FORMAT_1_FILE, Labels, 1) or Labels()
