"""Every feature is declared here, in a view: a group of features that are computed together.

A `View` added to `COMPUTED_VIEWS` appears in lookups, HTTP, Feast, history, `export` and training.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from clickloom_featurestore.counters.layout import feature_names
from clickloom_featurestore.features.assembler import Features, Inputs
from clickloom_featurestore.settings.families import Family, hashed_fields
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.click.options import ModelOptions
from clickloom_models.click.sources import Sources, fit_sources, locate
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array
from clickloom_models.text.lexical import LEXICAL_FEATURES, lexical_features

if TYPE_CHECKING:
    from clickloom_models.click.model import ClickModel

Compute = Callable[[Inputs, Features], Array]
TEXT_FIELDS = ("query", "title", "description", "url")
SIMILARITY, PREDICTION = "similarity", "prediction"
DERIVED_VIEWS = SMOOTHED_COEC, POSITION_EXPOSURE = "smoothed_coec", "position_exposure"
MODEL_VIEWS = (*DERIVED_VIEWS, PREDICTION)


class View(NamedTuple):
    name: str
    description: str
    features: tuple[str, ...]
    # Returns [feature, row], with NaN for null. It must pickle, so it cannot be a lambda.
    # A family's view has none: the reader supplies its counters.
    compute: Compute | None = None
    fields: tuple[str, ...] = ()  # those whose hashes or texts it reads
    needs: tuple[str, ...] = ()  # the earlier views whose features it reads


def _similarity(inputs: Inputs, features: Features) -> Array:
    return inputs.similarities


def _lexical(inputs: Inputs, features: Features) -> Array:
    return lexical_features(inputs.texts, inputs.urls)


COMPUTED_VIEWS = [
    View(
        SIMILARITY,
        "Embedding similarities of the query and the ad's text",
        tuple(SIMILARITY_FEATURES),
        _similarity,
        fields=("query", "title", "description"),
    ),
    View(
        "lexical",
        "How much of the query the ad's text and URL repeat",
        tuple(LEXICAL_FEATURES),
        _lexical,
        fields=TEXT_FIELDS,
    ),
]


def feature_views(settings: Settings) -> dict[str, tuple[str, ...]]:
    """The features that the click model is trained on, by view."""
    return {view.name: view.features for view in _model_inputs(settings)}


def declared_views(settings: Settings, model: ClickModel | None = None) -> dict[str, View]:
    """The model's inputs, what it derives from them, and its prediction. Inputs come first.

    The derived features are those of `model` if it is given, or else those of the settings.
    """
    inputs = _model_inputs(settings)
    counters = [view for view in inputs if view.compute is None]
    if model:
        sources = model.encoder.measures.sources
    else:
        names = tuple(name for view in counters for name in view.features)
        sources = _unfitted_sources(names, msgspec.json.encode(settings.model))
    stats = tuple(view.name for view in counters)
    derived = [
        View(name, description, features, partial(_derived, features, sources), needs=stats)
        for name, description, features in (
            (SMOOTHED_COEC, "Each COEC, smoothed toward its parent family's", sources.smoothed),
            (POSITION_EXPOSURE, "Expected clicks per impression, by family", sources.exposures),
        )
        if features
    ]
    prediction = View(
        PREDICTION,
        "The probability of a click at the top position, and its model",
        ("click_probability", "model_version"),
        _prediction,
        fields=hashed_fields(settings.attributes),
        needs=tuple(view.name for view in inputs),
    )
    return {view.name: view for view in (*inputs, *derived, prediction)}


def _model_inputs(settings: Settings) -> list[View]:
    positions = settings.counters.positions
    counters = [
        View(
            f"{name}_stats",
            _describe(family),
            feature_names(name, family, positions),
            fields=family.fields,
        )
        for name, family in settings.families.items()
    ]
    return counters + COMPUTED_VIEWS


def _describe(family: Family) -> str:
    life = family.half_life
    decay = f"with a half-life of {life}" if life and life.us else "never decayed"
    return f"Clicks, impressions, expected clicks and COEC by {', '.join(family.fields)}, {decay}"


@lru_cache(maxsize=8)
def _unfitted_sources(names: tuple[str, ...], options_json: bytes) -> Sources:
    """What a model would derive if its training rows had all of these features."""
    row = np.ones(1)
    rows = FeatureRows(names, np.ones((len(names), 1)), (), row, row, row)
    return fit_sources(rows, msgspec.json.decode(options_json, type=ModelOptions))


def _derived(
    names: tuple[str, ...], unfitted: Sources, inputs: Inputs, features: Features
) -> Array:
    """By the live model's formulas, which learn nothing from clicks and so suit any time."""
    live = inputs.live_model
    sources = live.model.encoder.measures.sources if live else unfitted
    found = locate(names, sources.names)
    return np.where(found[:, None] >= 0, sources.numbers(features.for_model(), 0)[found], np.nan)


def _prediction(inputs: Inputs, features: Features) -> Array:
    values = np.full((2, len(features.times_us)), np.nan)
    if scoring := inputs.scoring_model:
        values[0], values[1] = scoring.model.predict(features.for_model()), scoring.version
    return values
