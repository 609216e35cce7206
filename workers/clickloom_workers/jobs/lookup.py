"""One query, ad and user: their features and prediction, for a person to read."""

import math

import msgspec

from clickloom_featurestore.features.online import OnlineReader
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
    features = reader.read({name: [text] for name, text in fields.items()}, position)
    values = zip(features.names, features.values[:, 0].tolist(), strict=True)
    found = Lookup({name: None if math.isnan(value) else value for name, value in values})
    if live := reader.model.current():
        (found.model_version, model), rows = live, features.for_model()
        found.click_probability = float(model.predict(rows)[0])
        if explain:
            reasons = model.explain(rows)
            effects = zip(reasons.names, reasons.contributions[:, 0].tolist(), strict=True)
            largest = sorted(effects, key=lambda effect: -abs(effect[1]))
            found.explanation = {name: effect for name, effect in largest if effect}
    return found
