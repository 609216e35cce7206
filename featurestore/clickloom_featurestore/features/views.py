"""The features of a project: their names, their Feast views, and their values for some rows."""

from dataclasses import dataclass

import numpy as np

from clickloom_featurestore.counters.layout import feature_names
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array
from clickloom_models.text.lexical import LEXICAL_FEATURES

TEXT_FEATURES = (*SIMILARITY_FEATURES, *LEXICAL_FEATURES)  # they follow the counters' features


def feature_views(settings: Settings) -> dict[str, tuple[str, ...]]:
    counters = {
        f"{name}_stats": feature_names(name, family, settings.counters.positions)
        for name, family in settings.families.items()
    }
    return counters | {"similarity": tuple(SIMILARITY_FEATURES), "lexical": tuple(LEXICAL_FEATURES)}


@dataclass(frozen=True, slots=True)
class Features:
    """Like FeatureRows, in double precision so that large counts stay exact."""

    names: tuple[str, ...]
    values: Array
    fields: tuple[str, ...]
    hashes: Array
    times_us: Array
    positions: Array

    def for_model(self) -> FeatureRows:
        values = self.values.astype(np.float32)
        return FeatureRows(
            self.names, values, self.fields, self.hashes, self.times_us, self.positions
        )
