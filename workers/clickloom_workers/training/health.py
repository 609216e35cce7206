"""How training and the live model are doing. Reading this loads no numerical library."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import msgspec

from clickloom_featurestore.log.manifest import FORGOTTEN, read_manifest
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.atomic_files import read_hint, write_record
from clickloom_featurestore.storage.locks import exclusive
from clickloom_models.units import datetime_of
from clickloom_workers.training.result import TrainResult

FORMAT = 1
_KEPT = 200


class Run(msgspec.Struct, frozen=True, kw_only=True):
    finished: datetime
    seconds: float
    result: TrainResult | None = None
    error: str | None = None  # why there is no result


class LiveQuality(msgspec.Struct, frozen=True, kw_only=True):
    """A model's measures on impressions that it was not fitted to, once their labels closed."""

    version: int
    start_us: int
    stop_us: int
    impressions: int
    clicks: int
    auc: float | None
    log_loss: float | None
    normalized_entropy: float | None
    calibration: float | None
    # The features that moved most: the log odds that each now adds, over what it did in training.
    drift: dict[str, float]


class Health(msgspec.Struct, frozen=True, kw_only=True):
    """Oldest first."""

    format: int = FORMAT
    runs: tuple[Run, ...] = ()
    quality: tuple[LiveQuality, ...] = ()
    forgotten: datetime | None = None  # when `forget` last ran, in state format 1


def _folder(project: Project) -> Path:
    return project.state / "training"


def read_health(project: Project) -> Health:
    """Empty if there is no readable record."""
    return read_hint(_folder(project) / "health.json", Health, FORMAT) or Health()


def record(project: Project, entry: Run | LiveQuality) -> None:
    """The caller holds the trainer's lock."""
    health, name = read_health(project), "runs" if isinstance(entry, Run) else "quality"
    health = msgspec.structs.replace(health, **{name: (*getattr(health, name), entry)[-_KEPT:]})
    write_record(_folder(project) / "health.json", health)


def last_forget(project: Project) -> datetime | None:
    manifest = read_manifest(project.log)
    if manifest.format == 1:
        return read_health(project).forgotten
    segments = manifest.table(FORGOTTEN).segments
    return datetime_of(segments[-1].max_us) if segments else None


@contextmanager
def trainer_lock(project: Project) -> Iterator[None]:
    """One run at a time on a project. Another waits its turn."""
    _folder(project).mkdir(parents=True, exist_ok=True)
    with exclusive(_folder(project) / "lock"):
        for draft in _folder(project).glob(".*.draft"):
            draft.unlink()
        yield
