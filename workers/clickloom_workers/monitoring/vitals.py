"""A project's vital signs, from its small files alone: no numerical library is loaded."""

import shutil
import time

import msgspec

from clickloom_featurestore.labels import Labels, Stretch, click_outage, read_labels
from clickloom_featurestore.log.manifest import Tallies
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry import Card, Registry
from clickloom_models.errors import ClickloomError
from clickloom_workers.monitoring.heartbeat import Heartbeat, read_heartbeat
from clickloom_workers.training.health import LiveQuality, Run, read_health


class Vitals(msgspec.Struct, frozen=True, kw_only=True):
    now_s: float
    tallies: Tallies
    newest_us: int
    labels: Labels
    outage: Stretch | None
    worker: Heartbeat | None
    version: int | None
    pinned: bool
    card: Card | None
    registry_fault: str | None
    runs: tuple[Run, ...]
    quality: LiveQuality | None  # the live model's newest score
    free_bytes: int


def read_vitals(project: Project) -> Vitals:
    labels, manifest = read_labels(project), project.manifest()
    health, now_s = read_health(project), time.time()
    registry, version, pinned, card, fault = Registry(project.models), None, False, None, None
    try:
        version, pinned = registry.live_version(), registry.pinned()
        if version is not None:
            card = registry.card(version)
            registry.verify(version)
    except ClickloomError as error:
        fault = str(error)
    return Vitals(
        now_s=now_s,
        tallies=manifest.tallies,
        newest_us=manifest.newest_us,
        labels=labels,
        outage=click_outage(labels, manifest),
        worker=read_heartbeat(project, now_s),
        version=version,
        pinned=pinned,
        card=card,
        registry_fault=fault,
        runs=health.runs,
        quality=next((each for each in health.quality[::-1] if each.version == version), None),
        free_bytes=shutil.disk_usage(
            project.state if project.state.exists() else project.folder
        ).free,
    )
