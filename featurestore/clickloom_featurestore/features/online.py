"""Features and predictions as of now, for any process on the writer's host."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np
import polars as pl

from clickloom_featurestore.catalogue.reader import CatalogueReader
from clickloom_featurestore.counters.live import read_counters
from clickloom_featurestore.embedding.matrix import MatrixReader
from clickloom_featurestore.features.selection import KEYS, TEXT_FIELDS, Selection
from clickloom_featurestore.features.views import Features, feature_views
from clickloom_featurestore.log.manifest import CATALOGUE_REDO, CLICKS, IMPRESSIONS, read_manifest
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.live_model import LiveModel
from clickloom_featurestore.settings.families import AD_PART
from clickloom_featurestore.storage.keys import hash_fields
from clickloom_featurestore.storage.reader import EntryReader
from clickloom_featurestore.storage.signals import shared_folder
from clickloom_models.hashing import hash_strings
from clickloom_models.jit import Array
from clickloom_models.strings import Strings
from clickloom_models.text.lexical import lexical_features
from clickloom_models.text.normalize import normalize
from clickloom_models.text.tokens import AdTexts, TextColumn

Columns = Mapping[str, Sequence[str]]
_REMEMBERED_CHARACTERS = 256
_AD_TEXTS = slice(AD_PART.start, AD_PART.start + 3)  # title, description and url


class OnlineReader:
    """Open one and keep it. It is safe across threads and forks."""

    def __init__(self, project: Project) -> None:
        project.manifest()
        project.require_matrix()
        shared = shared_folder(project.settings.counters.shared_folder)
        self._everything = Selection.of(project.settings, feature_views(project.settings))
        self.layout, self.names = self._everything.layout, self._everything.names
        self.matrix = MatrixReader(project.matrix)
        self._models_folder, self._models = project.models, dict[int, LiveModel]()
        self._counters = EntryReader(
            project.counters, shared, partial(_ends, project, IMPRESSIONS, CLICKS)
        )
        self._catalogue = CatalogueReader(
            project.catalogue, shared, partial(_ends, project, CATALOGUE_REDO)
        )

    @property
    def model(self) -> LiveModel:
        """A forked child makes its own: its parent's may be locked, and would then never change."""
        process = os.getpid()
        return self._models.get(process) or self._models.setdefault(
            process, LiveModel(self._models_folder)
        )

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
            query, title, description, url = self._words(columns, hashes)
            texts = AdTexts(query, title, description)
            if only.similarity:
                values[only.similarity] = self.matrix.similarities(texts)
            if only.lexical:
                values[only.lexical] = lexical_features(texts, url)
        times_us, positions = np.full(rows, now_us), np.full(rows, position, np.int32)
        features = Features(only.names, values, layout.fields, hashes, times_us, positions)
        if only.prediction:
            predicted = values[only.prediction]
            predicted[:] = np.nan
            if live := self.model.current():
                predicted[0], predicted[1] = live[1].predict(features.for_model()), live[0]
        return features

    def _hash(self, columns: Columns) -> Array:
        fields, rows = self.layout.fields, len(next(iter(columns.values())))
        hashes = np.zeros((len(fields), rows), np.uint64)
        for name, texts in columns.items():
            place = fields.index("age_band" if name == "age" else name)
            if _is_one_text(texts):
                hashes[place] = _hash_one(name, texts[0])
            else:
                hashes[place] = _hash_many(name, texts)
        return hashes

    def _words(self, columns: Columns, hashes: Array) -> list[TextColumn]:
        """The `TEXT_FIELDS`. The ad's three are tokenized at once: each call has a fixed cost."""
        rows, stored = hashes.shape[1], hashes[_AD_TEXTS].ravel()
        if columns.keys().isdisjoint(TEXT_FIELDS[1:]):
            ad_texts = self._catalogue.texts(stored)
        else:
            given = [t.strip() for name in TEXT_FIELDS[1:] for t in columns.get(name, [""] * rows)]
            offsets, data = self._catalogue.texts(stored * np.array([not t for t in given], bool))
            known = (data[a:b].tobytes().decode() for a, b in pairwise(offsets.tolist()))
            ad_texts = Strings.of(own or other for own, other in zip(given, known, strict=True))
        words, queries = TextColumn.of(ad_texts), columns.get("query", [""] * rows)
        if _is_one_text(queries):
            query = _words_of_one(queries[0]).take(np.zeros(rows, np.intp))
        else:
            query = TextColumn.of(Strings.of(queries))
        return [query, *(words.take(slice(part * rows, (part + 1) * rows)) for part in range(3))]


def _ends(project: Project, *tables: str) -> dict[str, int]:
    return read_manifest(project.log).ends(*tables)


def _is_one_text(texts: Sequence[str]) -> bool:
    """As the query and the user of a page are. What comes of such a text is remembered."""
    return 0 < len(texts) == texts.count(texts[0]) and len(texts[0]) <= _REMEMBERED_CHARACTERS


@lru_cache(maxsize=4096)
def _words_of_one(text: str) -> TextColumn:
    return TextColumn.of(Strings.of([text]))


def _hash_many(name: str, texts: Sequence[str]) -> Array:
    if name == "age":
        return hash_fields(pl.DataFrame({name: list(map(str.strip, texts))}), ("age_band",))[0]
    return hash_strings(Strings.of(map(normalize if name == "query" else str.strip, texts)))


@lru_cache(maxsize=4096)
def _hash_one(name: str, text: str) -> np.uint64:
    return _hash_many(name, [text])[0]
