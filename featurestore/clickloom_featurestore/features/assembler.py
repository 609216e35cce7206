"""The one place where features are put together, for lookups, history, export and training.

A reader supplies what is stored, as of the rows' time. `views.py` declares what to compute from it.
"""

from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import numpy as np

from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array
from clickloom_models.text.tokens import AdTexts, TextColumn

if TYPE_CHECKING:
    from clickloom_featurestore.features.selection import Selection
    from clickloom_models.click.model import ClickModel

VersionedModel: TypeAlias = tuple[int, "ClickModel"]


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


class Reader(Protocol):
    """Some rows, and the stored state as of their time. `online.py` and `history.py` have one."""

    hashes: Array  # uint64 [field, row], completed from the catalogue
    positions: Array
    texts: AdTexts  # with `urls`, present only if a selected view lists a text among its fields
    urls: TextColumn

    def read_counters(self, out: Array) -> Array:
        """Fill the first features of `out[feature, row]`, and return each row's time."""

    def similarities(self) -> Array:
        """[feature, row], from an embedding that has not learned from the rows' future."""

    def scoring_model(self) -> VersionedModel | None:
        """The model that predicts these rows."""

    def live_model(self) -> VersionedModel | None:
        """The model that is served today."""


def assemble(only: "Selection", reader: Reader) -> Features:
    """The counters' features, then each computed view in the order of its declaration."""
    values = np.empty((len(only.names), len(reader.positions)))
    times_us = reader.read_counters(values)
    features = Features(
        only.names, values, only.layout.fields, reader.hashes, times_us, reader.positions
    )
    if only.computed:
        values[len(only.layout.names) :] = np.nan  # a view may copy all of `values`
        for compute, place in only.computed.values():
            values[place] = compute(reader, features)
    return features
