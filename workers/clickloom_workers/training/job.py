"""One training run: sample the window, fit, judge, refit, publish."""

import time
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.labels import ClickOutage, click_outage, read_labels
from clickloom_featurestore.log.manifest import read_manifest
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.live_model import LiveModel, VersionedModel
from clickloom_featurestore.registry.registry import DataRange, Index, Registry
from clickloom_models.click.fit import ClickFitter
from clickloom_models.click.model import ClickModel
from clickloom_models.errors import ClickloomError
from clickloom_workers.runtime.display import moment
from clickloom_workers.runtime.progress import OnProgress, ignore_progress
from clickloom_workers.training import gate
from clickloom_workers.training.checkpoint import draw_window
from clickloom_workers.training.health import Run, record, trainer_lock
from clickloom_workers.training.live import (
    holds_forgotten,
    keep_candidate,
    to_judge,
)
from clickloom_workers.training.result import TrainResult
from clickloom_workers.training.sample import Sample, plan_sample
from clickloom_workers.training.scoring import measures, score_sample


def train(project: Project, on_progress: OnProgress = ignore_progress) -> TrainResult:
    """Retrain, and publish if the gate passes. A writer may carry on beside it."""
    read_manifest(project.log)  # in state of a newer format, not even the failure is recorded
    with trainer_lock(project):
        started_s, result, failure = time.monotonic(), None, "interrupted"
        try:
            result = _noting_forgotten(project, _train(project, on_progress))
            return result
        except Exception as error:
            failure = str(error) or type(error).__name__
            raise
        finally:
            run = Run(
                finished=datetime.now(UTC),
                seconds=round(time.monotonic() - started_s, 3),
                result=result,
                error=None if result else failure,
            )
            record(project, run)


def _train(project: Project, on_progress: OnProgress) -> TrainResult:
    index = Registry(project.models).index()
    settings, labels, live = (
        project.settings.train,
        read_labels(project),
        LiveModel(project.models).current(),
    )
    result = TrainResult(outcome="unfit", version=live.version if live else None, reason="")
    with open_history(project) as history:
        if outage := click_outage(labels, history.log.manifest):
            return replace(result, reason=_no_clicks(outage))
        sample = draw_window(history, plan_sample(history, labels, settings.window.us), on_progress)
    if live:
        score_sample(project, live, sample)
        live = None if holds_forgotten(project, live.version) else to_judge(project, live)
    if (clicks := int(sample.clicked.sum())) < settings.min_clicks:
        reason = (
            f"Too little data: there are {len(sample):,} impressions whose join.window "
            f"has closed, with {clicks:,} clicks, and train.min_clicks is {settings.min_clicks:,}. "
            "Ingest more events, or wait for the worker."
        )
        return replace(result, reason=reason)
    held = sample.since(max(gate.held_out_from(sample), live.unseen_us if live else 0))
    if live and index.rollback_us:
        learned = sample.since(index.rollback_us).clicked.sum() - held.clicked.sum()
        if learned < settings.min_clicks:
            reason = (
                f"Model {live.version} was rolled back to, and stays live until a candidate can be "
                f"fitted to {settings.min_clicks:,} newer clicks, or `clickloom models unpin`."
            )
            return replace(result, outcome="kept", reason=reason)
    if live and held.clicked.sum() < gate.LEAST_CLICKS:
        reason = f"Too few clicks have come since model {live.version} was fitted to judge another."
        return replace(result, outcome="kept", reason=reason)
    return _fit_and_judge(project, sample, held, live, index, result)


def _noting_forgotten(project: Project, result: TrainResult) -> TrainResult:
    version = Registry(project.models).live_version() if result.published else result.version
    if version is None or not holds_forgotten(project, version):
        return result
    note = f"Model {version} is from before the last `forget`, and may still hold those people."
    return replace(result, reason=f"{result.reason} {note}")


def _fit_and_judge(
    project: Project,
    sample: Sample,
    held: Sample,
    live: VersionedModel | None,
    index: Index,
    result: TrainResult,
) -> TrainResult:
    settings = project.settings
    fitter = ClickFitter(settings.model, top_only=settings.train.positions == "top")
    try:
        model = gate.fit_candidate(fitter, sample, held)
    except ClickloomError as error:
        return replace(result, reason=str(error))
    predicted = model.predict(held.rows)
    found = measures(held, predicted)
    result = replace(result, rows=len(sample) - len(held), held_out_rows=len(held), **found)
    fault = gate.fault(held, predicted, settings.train.calibration_tolerance)
    if live:
        served = live.model.predict(held.rows)
        if fault and not gate.fault(held, served, settings.train.calibration_tolerance):
            reason = f"{fault} Model {live.version} is sound on the same rows, and stays live."
            return replace(result, outcome="kept", reason=reason)
        if not fault and not gate.is_better(held, predicted, served):
            reason = f"Model {live.version} is at least as good on the newest rows, and stays live."
            return replace(result, outcome="kept", reason=reason)
    if fault:
        return replace(result, reason=fault)
    refitted = gate.refit(fitter, sample, held, settings.train.calibration_tolerance)
    seen = len(sample) if refitted else result.rows
    version = _publish(project, refitted or model, sample, seen, found, index)
    candidate_us, served_us = sample.rows.times_us[[result.rows - 1, seen - 1]].tolist()
    keep_candidate(project, VersionedModel(version, model, candidate_us + 1), served_us + 1)
    reason = f"Model {version} passed the gate, and is live."
    if (serving := Registry(project.models).live_version()) != version:
        why = "is pinned" if Registry(project.models).pinned() else "was rolled back to meanwhile"
        reason = f"Model {version} passed the gate, but model {serving} {why} and stays live."
    return replace(result, outcome="published", published=True, version=version, reason=reason)


def _publish(
    project: Project,
    model: ClickModel,
    sample: Sample,
    rows: int,
    found: dict[str, float | None],
    began_with: Index,
) -> int:
    settings, registry, times_us = project.settings, Registry(project.models), sample.rows.times_us
    data = DataRange(
        first_us=int(times_us[0]),
        last_us=int(times_us[rows - 1]),
        rows=rows,
        clicks=int(sample.clicked[:rows].sum()),
    )
    used = msgspec.to_builtins({"model": settings.model, "train": settings.train}, enc_hook=str)
    used["chosen"] = {"l1": model.l1, "learning_rate": model.learning_rate}
    version = registry.publish(
        model, data=data, metrics=found, settings=used, began_with=began_with
    )
    registry.prune(settings.train.keep)
    return version


def _no_clicks(outage: ClickOutage) -> str:
    expected = f", where {outage.expected_clicks:,.0f} were due" if outage.expected_clicks else ""
    return (
        f"The click stream has died or collapsed: since {moment(outage.start_us)}, "
        f"{outage.impressions:,} impressions have had {outage.clicks:,} clicks{expected}. "
        "Check the source of clicks. Training resumes when they do."
    )
