"""The live version's two models: the one that serves, and the candidate that the gate judged.

The one that serves was refitted to the gate's rows, so at first no rows are fair to it. Until
enough have come, its candidate stands in for it. That copy is disposable.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.live_model import VersionedModel
from clickloom_featurestore.registry.registry import Registry
from clickloom_models.click.archive import read_archive, write_archive
from clickloom_models.errors import ClickloomError
from clickloom_workers.training.health import last_forget


@dataclass(frozen=True, slots=True)
class _StandIn:
    candidate: VersionedModel
    served_unseen_us: int  # After a restore, a version's number alone may name another model.


def holds_forgotten(project: Project, version: int) -> bool:
    """Whether it may have been fitted to someone whom `forget` has removed since."""
    if (forgotten := last_forget(project)) is None:
        return False
    with suppress(ClickloomError):
        return Registry(project.models).card(version).created <= forgotten
    return True


def to_judge(project: Project, served: VersionedModel) -> VersionedModel:
    """Its candidate, until the labels since the refit span as long as the gate's rows did."""
    with suppress(ClickloomError):
        kept = read_archive(_path(project), _StandIn)
        is_its = (kept.candidate.version, kept.served_unseen_us) == (
            served.version,
            served.unseen_us,
        )
        since_us = read_labels(project).closed_us - served.unseen_us
        if is_its and since_us < served.unseen_us - kept.candidate.unseen_us:
            return kept.candidate
    return served


def keep_candidate(project: Project, candidate: VersionedModel, served_unseen_us: int) -> None:
    """The caller holds the trainer's lock."""
    path = _path(project)
    path.parent.mkdir(exist_ok=True)
    with project.scratch() as scratch:
        write_archive(scratch / path.name, _StandIn(candidate, served_unseen_us))
        (scratch / path.name).replace(path)


def _path(project: Project) -> Path:
    return project.state / "training" / "candidate.npz"
