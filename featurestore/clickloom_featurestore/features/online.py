"""Features and predictions as of now, for any process on the writer's host."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np

from clickloom_featurestore.catalogue.reader import CatalogueReader
from clickloom_featurestore.counters.live import read_counters
from clickloom_featurestore.embedding.matrix import MatrixReader
from clickloom_featurestore.features.assembler import Features, Inputs, assemble
from clickloom_featurestore.features.selection import KEYS, Selection
from clickloom_featurestore.features.views import MODEL_VIEWS, SIMILARITY, TEXT_FIELDS
from clickloom_featurestore.log.changed_queries import require_current_keys
from clickloom_featurestore.log.manifest import (
    CATALOGUE_REDO,
    CLICKS,
    FORMAT_VERSION,
    IMPRESSIONS,
    read_manifest,
)
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.live_model import LiveModel, VersionedModel
from clickloom_featurestore.settings.families import AD_PART
from clickloom_featurestore.storage.keys import hash_request, is_one_text
from clickloom_featurestore.storage.reader import EntryReader
from clickloom_featurestore.storage.signals import shared_folder
from clickloom_models.jit import Array
from clickloom_models.strings import Strings
from clickloom_models.text.tokens import AdTexts, TextColumn

Columns = Mapping[str, Sequence[str]]
_AD_TEXTS = slice(AD_PART.start, AD_PART.start + 3)  # title, description and url


class OnlineReader:
    """Open one and keep it. It is safe across threads and forks."""

    def __init__(self, project: Project) -> None:
        if project.manifest().format < FORMAT_VERSION:
            with open_log(project.log) as log:
                require_current_keys(log)
        project.require_matrix()
        shared = shared_folder(project.settings.counters.shared_folder)
        self._everything = Selection.of(project.settings)
        self.names = self._everything.names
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

    def read(
        self,
        columns: Columns,
        position: int = 1,
        only: Selection | None = None,
        model: VersionedModel | None = None,
    ) -> Features:
        """Features for rows of event fields, such as `query`, `user_id` and `ad_id`.

        An empty text is missing. The catalogue supplies what is left out of an ad or a user.
        By default it gives the features that the model is trained on, and any prediction that
        `only` asks for is the live model's.
        """
        only = only or self._everything
        hashes = hash_request(columns, only.layout.fields)
        if not only.fields.issubset(KEYS):
            self._catalogue.complete(hashes)
        layout, rows = only.layout, hashes.shape[1]
        values = np.empty((len(only.names), rows))
        times_us = np.full(rows, read_counters(self._counters, layout, hashes, values))
        positions = np.full(rows, position, np.int32)
        features = Features(only.names, values, layout.fields, hashes, times_us, positions)
        if not only.computed:
            return features
        words = self._words(columns, hashes) if only.texts else [TextColumn.missing(rows)] * 4
        texts, similarities = AdTexts(*words[:3]), values[:0]
        if SIMILARITY in only.computed:
            similarities = self.matrix.similarities(texts)
        if model is None and not only.computed.keys().isdisjoint(MODEL_VIEWS):
            model = self.model.current()
        return assemble(only, features, Inputs(texts, words[3], similarities, model, model))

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
        if is_one_text(queries):
            query = _words_of_one(queries[0]).take(np.zeros(rows, np.intp))
        else:
            query = TextColumn.of(Strings.of(queries))
        return [query, *(words.take(slice(part * rows, (part + 1) * rows)) for part in range(3))]


def _ends(project: Project, *tables: str) -> dict[str, int]:
    return read_manifest(project.log).ends(*tables)


@lru_cache(maxsize=4096)
def _words_of_one(text: str) -> TextColumn:
    return TextColumn.of(Strings.of([text]))
