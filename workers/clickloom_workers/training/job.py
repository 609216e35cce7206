"""One training run: sample the window, fit, judge, publish."""

from math import isfinite

import msgspec
from msgspec.structs import replace

from clickloom_featurestore.history import open_history
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry import DataRange, Registry
from clickloom_models import metrics
from clickloom_models.click.fit import fit_click_model
from clickloom_models.errors import ClickloomError
from clickloom_workers.training import gate
from clickloom_workers.training.result import TrainResult
from clickloom_workers.training.sample import Progress, Sample, draw_sample, plan_sample


def train(project: Project, on_progress: Progress = lambda done, total: None) -> TrainResult:
    """Retrain, and publish if the gate passes. A writer may carry on beside it."""
    labels = read_labels(project)
    with open_history(project) as history:
        plan = plan_sample(history, labels, project.settings.train.window.us)
        sample = draw_sample(history, plan, on_progress)
    return _fit_and_judge(project, sample)


def _fit_and_judge(project: Project, sample: Sample) -> TrainResult:
    settings, registry = project.settings, Registry(project.models)
    result = TrainResult(outcome="unfit", version=registry.live_version(), reason="")
    if (clicks := int(sample.clicked.sum())) < settings.train.min_clicks:
        return replace(result, reason=f"Too little data: {clicks} clicks. Ingest more events.")
    held = sample.since(gate.held_out_from(sample))
    fitted = sample.take(slice(len(sample) - len(held)))
    top_only = settings.train.positions == "top"
    try:
        model = fit_click_model(
            fitted.rows, fitted.clicked, settings.model, top_only=top_only, weights=fitted.weights
        )
    except ClickloomError as error:
        return replace(result, reason=str(error))
    predicted = model.predict(held.rows)
    quality = metrics.quality(held.clicked, predicted, held.weights)
    measures = {
        name: value if isfinite(value := getattr(quality, name)) else None
        for name in ("auc", "log_loss", "normalized_entropy", "calibration")
    }
    result = replace(result, rows=len(fitted), held_out_rows=len(held), **measures)
    if fault := gate.fault(held, predicted, settings.train.calibration_tolerance):
        return replace(result, reason=fault)
    times_us = fitted.rows.times_us
    data = DataRange(
        first_us=int(times_us[0]),
        last_us=int(times_us[-1]),
        rows=len(fitted),
        clicks=int(fitted.clicked.sum()),
    )
    used = msgspec.to_builtins({"model": settings.model, "train": settings.train}, enc_hook=str)
    version = registry.publish(model, data=data, metrics=measures, settings=used)
    reason = "It passed the gate."
    return replace(result, outcome="published", published=True, version=version, reason=reason)
