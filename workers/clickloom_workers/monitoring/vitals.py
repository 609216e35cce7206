"""A project's vital signs, from its small files alone: no numerical library is loaded."""

import shutil
import time
from contextlib import suppress

import msgspec

from clickloom_featurestore.labels import ClickOutage, Labels, click_outage, read_labels
from clickloom_featurestore.log.manifest import IMPRESSIONS, EventCounts
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.registry import Card, Registry
from clickloom_models.errors import ClickloomError
from clickloom_workers.maintenance.verify import verify
from clickloom_workers.monitoring.heartbeat import Heartbeat, read_heartbeat
from clickloom_workers.training.health import LiveQuality, Run, read_health


class Vitals(msgspec.Struct, frozen=True, kw_only=True):
    now_s: float
    event_counts: EventCounts
    newest_us: int  # the stream's time
    latest_stamp_us: int  # of any impression, even an outlier
    last_read_us: int  # the newest stamp in the log's last file
    labels: Labels
    outage: ClickOutage | None
    worker: Heartbeat | None
    version: int | None
    pinned: bool
    card: Card | None
    faults: tuple[str, ...]  # what is damaged, each with its remedy
    runs: tuple[Run, ...]
    quality: LiveQuality | None  # the live model's newest score
    free_bytes: int


def read_vitals(project: Project, most_bytes: int = 0) -> Vitals:
    """`most_bytes` is how much of each part of the state may be read to find damage."""
    labels = read_labels(project)
    manifest, health, now_s = project.manifest(), read_health(project), time.time()
    registry, version, pinned, card = Registry(project.models), None, False, None
    with suppress(ClickloomError):
        version, pinned = registry.live_version(), registry.pinned()
        card = None if version is None else registry.card(version)
    stamps_us = [each.max_us for each in manifest.table(IMPRESSIONS).segments] or [0]
    return Vitals(
        now_s=now_s,
        event_counts=manifest.event_counts,
        newest_us=manifest.newest_us,
        latest_stamp_us=max(stamps_us),
        last_read_us=stamps_us[-1],
        labels=labels,
        outage=click_outage(labels, manifest),
        worker=read_heartbeat(project, now_s),
        version=version,
        pinned=pinned,
        card=card,
        faults=tuple(map(str, verify(project, most_bytes))),
        runs=health.runs,
        quality=next((each for each in health.quality[::-1] if each.version == version), None),
        free_bytes=shutil.disk_usage(
            project.state if project.state.exists() else project.folder
        ).free,
    )
