"""One query, ad and user: their features and prediction, for a person to read."""

import math

import msgspec

from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.features.selection import Selection
from clickloom_featurestore.features.views import PREDICTION
from clickloom_featurestore.project import Project


class Lookup(msgspec.Struct):
    features: dict[str, float | None]
    click_probability: float | None = None
    model_version: int | None = None
    explanation: dict[str, float] | None = None  # log odds, the largest effect first


def lookup(
    project: Project, fields: dict[str, str], *, position: int = 1, explain: bool = False
) -> Lookup:
    reader = OnlineReader(project)
    live, only = reader.model.current(), Selection.of(project.settings, [PREDICTION])
    features = reader.read({name: [text] for name, text in fields.items()}, position, only, live)
    pairs = zip(features.names, features.values[:, 0].tolist(), strict=True)
    values = {name: None if math.isnan(value) else value for name, value in pairs}
    probability, version = values.pop("click_probability"), values.pop("model_version")
    found = Lookup(values, probability, None if version is None else int(version))
    if live and explain:
        reasons = live.model.explain(features.for_model())
        effects = zip(reasons.names, reasons.contributions[:, 0].tolist(), strict=True)
        largest = sorted(effects, key=lambda effect: -abs(effect[1]))
        found.explanation = {name: effect for name, effect in largest if effect}
    return found
