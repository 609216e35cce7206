"""A project's vital signs, from its small files alone: no numerical library is loaded."""

import shutil
import time

import msgspec

from clickloom_featurestore.labels import Labels, read_labels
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
    worker: Heartbeat | None
    version: int | None
    pinned: bool
    card: Card | None
    registry_fault: str | None
    runs: tuple[Run, ...]
    quality: LiveQuality | None  # the live model's newest score
    free_bytes: int


def read_vitals(project: Project) -> Vitals:
    manifest, health, now_s = project.manifest(), read_health(project), time.time()
    registry, version, pinned, card, fault = Registry(project.models), None, False, None, None
    try:
        version, pinned = registry.live_version(), registry.pinned()
        card = None if version is None else registry.card(version)
    except ClickloomError as error:
        fault = str(error)
    return Vitals(
        now_s=now_s,
        tallies=manifest.tallies,
        newest_us=manifest.newest_us,
        labels=read_labels(project),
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
