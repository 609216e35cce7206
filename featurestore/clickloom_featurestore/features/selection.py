"""The work that some views need, so that a request for few of them does no more."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.features.views import feature_views
from clickloom_featurestore.settings.families import AD_FIELDS
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.text.lexical import LEXICAL_FEATURES

KEYS = ("user_id", "query", "ad_id")
PREDICTION_FEATURES = ("click_probability", "model_version")
TEXT_FIELDS = ("query", "title", "description", "url")


def key_of(field: str) -> str:
    """The key that a field is resolved from."""
    return field if field in KEYS else "ad_id" if field in AD_FIELDS else "user_id"


def family_fields(layout: CounterLayout) -> set[str]:
    used = int(np.bitwise_or.reduce(layout.families["fields"]))
    return {name for at, name in enumerate(layout.fields) if used >> at & 1}


class Selection(NamedTuple):
    """`names` are the counters' features, then those of each slice that is not None."""

    layout: CounterLayout
    names: tuple[str, ...]
    fields: frozenset[str]  # the hashed fields that are read
    similarity: slice | None = None
    lexical: slice | None = None
    prediction: slice | None = None

    @classmethod
    def of(cls, settings: Settings, views: Collection[str]) -> "Selection":
        if predicts := "prediction" in views:
            views = [*feature_views(settings), "prediction"]
        families = {name for name in settings.families if f"{name}_stats" in views}
        layout = CounterLayout.of(settings, families)
        fields = set(layout.fields) if predicts else family_fields(layout)
        names, places = layout.names, dict[str, slice]()
        for view, features, reads in (
            ("similarity", SIMILARITY_FEATURES, TEXT_FIELDS[:3]),
            ("lexical", LEXICAL_FEATURES, TEXT_FIELDS),
            ("prediction", PREDICTION_FEATURES, ()),
        ):
            if view in views:
                places[view] = slice(len(names), len(names) + len(features))
                names += tuple(features)
                fields.update(reads)
        return cls(layout, names, frozenset(fields), **places)
