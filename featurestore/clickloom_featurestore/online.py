"""Features and predictions as of now, for any process on the writer's host."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
import polars as pl

from clickloom_featurestore.catalogue.reader import CatalogueReader
from clickloom_featurestore.cells.reader import CellReader
from clickloom_featurestore.cells.sharing import shared_folder
from clickloom_featurestore.features import Features, feature_views
from clickloom_featurestore.keys import hash_fields
from clickloom_featurestore.live_counters import read_counters
from clickloom_featurestore.matrix import MatrixReader
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry import LiveModel
from clickloom_featurestore.selection import KEYS, TEXT_FIELDS, Selection
from clickloom_models.hashing import hash_strings
from clickloom_models.jit import Array
from clickloom_models.strings import Strings
from clickloom_models.text.lexical import lexical_features
from clickloom_models.text.normalize import normalize
from clickloom_models.text.tokens import AdTexts, TextColumn

Columns = Mapping[str, Sequence[str]]
_normalized = lru_cache(maxsize=256)(normalize)


class OnlineReader:
    """Open one and keep it. It is safe across threads and forks."""

    def __init__(self, project: Project) -> None:
        project.manifest()
        shared = shared_folder(project.settings.counters.shared_folder)
        self._everything = Selection.of(project.settings, feature_views(project.settings))
        self.layout, self.names = self._everything.layout, self._everything.names
        self.matrix = MatrixReader(project.matrix)
        self.model = LiveModel(project.models)
        self._counters = CellReader(project.counters, shared)
        self._catalogue = CatalogueReader(project.catalogue, shared)

    def read(self, columns: Columns, position: int = 1, only: Selection | None = None) -> Features:
        """Features for rows of event fields, such as `query`, `user_id` and `ad_id`.

        An empty text is missing. The catalogue supplies what is left out of an ad or a user.
        With no selection, it gives every feature but the prediction.
        """
        only = only or self._everything
        layout, hashes = only.layout, self._hash(columns)
        if not only.fields.issubset(KEYS):
            self._catalogue.complete(hashes)
        rows = hashes.shape[1]
        values = np.empty((len(only.names), rows))
        now_us = read_counters(self._counters, layout, hashes, values)
        if only.similarity or only.lexical:
            texts = AdTexts(*(self._words(name, columns, hashes) for name in TEXT_FIELDS[:3]))
            if only.similarity:
                values[only.similarity] = self.matrix.similarities(texts)
            if only.lexical:
                values[only.lexical] = lexical_features(texts, self._words("url", columns, hashes))
        times_us, positions = np.full(rows, now_us), np.full(rows, position, np.int32)
        features = Features(only.names, values, layout.fields, hashes, times_us, positions)
        if only.prediction:
            predicted = values[only.prediction]
            predicted[:] = np.nan
            if live := self.model.current():
                predicted[0], predicted[1] = live[1].predict(features.for_model()), live[0]
        return features

    def _words(self, name: str, columns: Columns, hashes: Array) -> TextColumn:
        return TextColumn.of(Strings.of(self._texts(name, columns, hashes)))

    def _hash(self, columns: Columns) -> Array:
        fields, rows = self.layout.fields, len(next(iter(columns.values())))
        names = [name for name in columns if name != "age"]
        cleaned = (
            map(_normalized if name == "query" else str.strip, columns[name]) for name in names
        )
        hashes = np.zeros((len(fields), rows), np.uint64)
        given = hash_strings(Strings.of(chain.from_iterable(cleaned)))
        hashes[[fields.index(name) for name in names]] = given.reshape(len(names), rows)
        if "age" in columns:
            hashes |= hash_fields(pl.DataFrame({"age": columns["age"]}), fields)
        return hashes

    def _texts(self, name: str, columns: Columns, hashes: Array) -> Sequence[str]:
        values = hashes[self.layout.fields.index(name)].tolist()
        if name not in columns:
            return self._catalogue.texts.get(values)
        given = columns[name]
        if name == "query" or all(map(str.strip, given)):
            return given
        stored = self._catalogue.texts.get(values)
        return [text.strip() or known for text, known in zip(given, stored, strict=True)]
