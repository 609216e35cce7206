"""What each group of features earns: the whole model, against one refitted without the group."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.features.views import feature_views
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.families import AD_FIELDS, CONTEXT_FIELDS
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.click.options import ModelOptions
from clickloom_models.click.sources import is_excluded
from clickloom_models.jit import Array
from clickloom_workers.evaluation.comparison import Gain, gain
from clickloom_workers.evaluation.split import Holdout, Split
from clickloom_workers.runtime.progress import OnProgress, ignore_progress


@dataclass(frozen=True, slots=True)
class GroupGain:
    group: str
    gain: Gain


def feature_group_gains(
    project: Project, on_progress: OnProgress = ignore_progress
) -> list[GroupGain]:
    """Fitted to the log's third quarter and scored on its last. The largest gain comes first."""
    labels = read_labels(project)
    with open_history(project) as history:
        holdout, _ = Split.of(history, labels).draw({})
    whole = holdout.predictions(project.settings.model)
    return group_gains(project.settings, holdout, whole, on_progress)


def group_gains(
    settings: Settings, holdout: Holdout, whole: Array, on_progress: OnProgress
) -> list[GroupGain]:
    without, gains = _without_each(settings, holdout), []
    for group, options in without.items():
        gains.append(GroupGain(group, gain(holdout.test, whole, holdout.predictions(options))))
        on_progress(len(gains), len(without))
    return sorted(gains, key=lambda each: -each.gain.auc_loss_reduction_percent.estimate)


def _without_each(settings: Settings, holdout: Holdout) -> dict[str, ModelOptions]:
    """A group that the log never fills, or that the settings leave out, is not listed."""
    options, rows, families = settings.model, holdout.train.rows, settings.families
    members = defaultdict[str, list[str]](list)
    for view, names in feature_views(settings).items():
        family = families.get(view.removesuffix("_stats")) if view.endswith("_stats") else None
        for name in names:
            filled = np.isfinite(rows.values[rows.names.index(name)]).any()
            if filled and not is_excluded(name, options):
                members[_group_of(set(family.fields)) if family else view].append(name)
    without = {
        group: replace(options, exclude=(*options.exclude, *names))
        for group, names in members.items()
    }
    without["segments"] = replace(options, segments=0, ucoec=False)
    without["context"] = replace(options, context=False)
    return {group: other for group, other in without.items() if other != options}


def _group_of(fields: set[str]) -> str:
    if "user_id" in fields:
        return "user history"
    if fields - {"query", "ad_id", *AD_FIELDS, *CONTEXT_FIELDS}:
        return "demographic history"
    if fields.intersection(CONTEXT_FIELDS):
        return "context history"
    if "query" in fields:
        return "query history" if len(fields) == 1 else "query-ad history"
    return "ad history"
