"""The views that a project's settings give, and their Feast definitions."""

from pathlib import Path
from typing import Any, NamedTuple

from feast import Entity, FeatureService, FeatureView, Field, ValueType
from feast.types import Float64, Int64, String

from clickloom_featurestore.feast_plugin.source import LogSource
from clickloom_featurestore.features.selection import KEYS, key_of, with_inputs
from clickloom_featurestore.features.views import DERIVED_VIEWS, SIMILARITY, declared_views
from clickloom_featurestore.settings.loading import load_settings
from clickloom_featurestore.settings.settings import Settings

WHOLE_NUMBER = "model_version"  # the one feature that is not a float
TEXT_VIEW = "text_similarity"
_TEXT_KEYS = {"query_text": "query", "title": "title", "description": "description"}
_ENTITIES = {
    "user_id": 'A user; "" if anonymous',
    "query": "A search query, compared after NFKC, case folding and collapsing of spaces",
    "ad_id": "An ad. Its text and its owners come from the catalogue",
    "query_text": "A search query to compare with an ad's text",
    "title": "The title of an ad, seen before or not",
    "description": 'The description of an ad; "" if it has none',
}


class FeastView(NamedTuple):
    keys: dict[str, str]  # each join key, and the event field that it gives
    features: dict[str, str]  # each feature, and its name in the computed view
    computed_as: str
    description: str


def project_views(settings: Settings) -> dict[str, FeastView]:
    declared, views = declared_views(settings), {}
    for name, view in declared.items():
        needed = {key_of(field) for each in with_inputs(declared, [name]) for field in each.fields}
        keys = {key: key for key in KEYS if key in needed}
        views[name] = FeastView(keys, {f: f for f in view.features}, name, view.description)
    renamed = {f"text_{feature}": feature for feature in declared[SIMILARITY].features}
    description = "Embedding similarities, computed on demand from the texts in the request"
    return views | {TEXT_VIEW: FeastView(_TEXT_KEYS, renamed, SIMILARITY, description)}


def definitions(folder: Path | str) -> dict[str, Any]:
    """The Feast objects of the project in this folder, by name."""
    return feast_objects(load_settings(Path(folder)))


def feast_objects(settings: Settings) -> dict[str, Any]:
    # The prefix leaves names such as `user` to the repo's own entities.
    entities = {
        key: Entity(
            name=f"clickloom_{key}", join_keys=[key], value_type=ValueType.STRING, description=text
        )
        for key, text in _ENTITIES.items()
    }
    source = LogSource()
    views = [
        FeatureView(
            name=name,
            entities=[entities[key] for key in view.keys],
            schema=[
                *(Field(name=key, dtype=String) for key in view.keys),
                *(
                    Field(name=feature, dtype=Int64 if feature == WHOLE_NUMBER else Float64)
                    for feature in view.features
                ),
            ],
            source=source,
            description=view.description,
        )
        for name, view in project_views(settings).items()
    ]
    # The derived views are left out, so that models served from the service keep their columns.
    service = FeatureService(
        name="click_features",
        features=[view for view in views if view.name not in (TEXT_VIEW, *DERIVED_VIEWS)],
        description="Every view that user_id, query and ad_id can serve",
    )
    return {each.name: each for each in (source, *entities.values(), *views, service)}
