"""Putting the page together. It holds no script, and asks the network for nothing."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.live_model import LiveModel
from clickloom_featurestore.registry.registry import Card, Registry
from clickloom_featurestore.storage.atomic_files import replacing
from clickloom_models.errors import ClickloomError
from clickloom_workers.monitoring.checks import run_checks, verdict
from clickloom_workers.monitoring.vitals import read_vitals
from clickloom_workers.report import charts
from clickloom_workers.report.quality import score_unseen
from clickloom_workers.report.traffic import read_latest, read_timeline
from clickloom_workers.runtime.display import moment, printable
from clickloom_workers.runtime.progress import OnProgress, ignore_progress
from clickloom_workers.training.health import read_health
from clickloom_workers.training.live import to_judge

_VERSIONS = 12


def write_report(project: Project, path: Path, on_progress: OnProgress = ignore_progress) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ClickloomError(f"{path} cannot be written. Name a file in a folder that exists.")
    text = render_report(project, on_progress)
    with replacing(path) as draft:
        draft.write_text(text, "utf-8")


def render_report(project: Project, on_progress: OnProgress = ignore_progress) -> str:
    """The page's HTML. A writer may run meanwhile; a training run under way is waited for."""
    vitals, served = read_vitals(project), LiveModel(project.models).current()
    live = to_judge(project, served) if served and served.unseen_us else None
    with open_log(project.log) as log:
        timeline, latest = read_timeline(log), read_latest(log, vitals.labels)
    checks, delays_s = run_checks(vitals), latest.delays_s
    page = _environment().get_template("page.html")
    return page.render(
        name=project.folder.name,
        window=project.settings.join.window,
        vitals=vitals,
        checks=checks,
        verdict=verdict(checks),
        timeline=timeline,
        latest=latest,
        quantiles_s=np.quantile(delays_s, (0.5, 0.99)).tolist() if len(delays_s) else None,
        live=live,
        unseen=score_unseen(project, live, on_progress) if live and timeline else None,
        cards=_cards(Registry(project.models)),
        scores=read_health(project).quality,
        charts=charts,
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("clickloom_workers.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"moment": moment, "printable": printable, "number": _number}
    return environment


def _number(value: float | None, pattern: str = ",") -> str:
    return "-" if value is None else format(value, pattern)


def _cards(registry: Registry) -> list[Card]:
    """The newest first. Damaged cards are skipped; the health checks report the live one's."""
    cards = []
    with suppress(ClickloomError):
        for version in registry.versions()[::-1][:_VERSIONS]:
            with suppress(ClickloomError):
                cards.append(registry.card(version))
    return cards
