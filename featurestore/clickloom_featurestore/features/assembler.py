"""The one place where features are put together, for lookups, history, export and training.

A reader, online or historical, supplies the counters and the other inputs as of the rows' time.
`views.py` declares what is computed from them.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clickloom_featurestore.registry.live_model import VersionedModel
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array
from clickloom_models.text.tokens import AdTexts, TextColumn

if TYPE_CHECKING:
    from clickloom_featurestore.features.selection import Selection


class Features(NamedTuple):
    """Like `FeatureRows`, but in double precision so that large counts stay exact."""

    names: tuple[str, ...]
    values: Array  # float64 [name, row]; NaN is null
    fields: tuple[str, ...]
    hashes: Array
    times_us: Array
    positions: Array

    def column(self, name: str) -> Array:
        return self.values[self.names.index(name)]

    def for_model(self) -> FeatureRows:
        values = self.values.astype(np.float32)
        return FeatureRows(
            self.names, values, self.fields, self.hashes, self.times_us, self.positions
        )


class Inputs(NamedTuple):
    """What a reader finds besides counters. What the selected views do not need is left missing."""

    texts: AdTexts
    urls: TextColumn
    similarities: Array  # [feature, row], from an embedding that has not seen the rows' future
    scoring_model: VersionedModel | None  # the model that predicts these rows
    live_model: VersionedModel | None  # the model that is served today


def assemble(only: Selection, features: Features, inputs: Inputs) -> Features:
    """Complete `features`, which has the counters, with each computed view in declared order."""
    features.values[len(only.layout.names) :] = np.nan  # a view may copy all of the values
    for compute, place in only.computed.values():
        features.values[place] = compute(inputs, features)
    return features
