"""Requested views, grouped so that all those with the same key columns are computed at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from clickloom_featurestore.feast_plugin.views import (
    TEXT_VIEW,
    WHOLE_NUMBER,
    FeastView,
    project_views,
)
from clickloom_featurestore.features.selection import Selection
from clickloom_featurestore.settings.families import CONTEXT_FIELDS
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array

Requested = Sequence[tuple[Any, Sequence[str]]]  # Feast's views, each with its wanted features


class Pass(NamedTuple):
    columns: dict[str, str]  # each event field, and the request's column that gives it
    selection: Selection


class ViewPlace(NamedTuple):
    name: str
    computed: slice  # all its features, among those of the passes end to end
    wanted: slice  # among the outputs


class Passes(NamedTuple):
    passes: list[Pass]
    views: list[ViewPlace]
    outputs: list[str]
    rows: Array  # where each output is, among the passes' features end to end
    whole_numbers: list[int]  # outputs
    key_sets: dict[frozenset[str], str]  # each set of key columns, and a view that has it

    @classmethod
    def of(cls, settings: Settings, requested: Requested, full_names: bool) -> Passes:
        known = project_views(settings)
        groups: dict[object, list[tuple[int, FeastView]]] = {}
        for index, (table, features) in enumerate(requested):
            view = known.get(table.name)
            if view is None or not view.features.keys() >= set(features):
                raise ClickloomError(
                    f"The view {table.name} in Feast's registry does not match clickloom.toml. "
                    "Run `feast apply`, and restart what serves it."
                )
            aliases = table.projection.join_key_map
            keys = {aliases.get(key, key): field for key, field in view.keys.items()}
            group = (table.name == TEXT_VIEW, *sorted(aliases.items()))
            groups.setdefault(group, []).append((index, view._replace(keys=keys)))
        passes, first, placed = [], 0, {}
        for members in groups.values():
            selection = Selection.of(settings, {view.computed_as for _, view in members})
            columns = {field: key for _, view in members for key, field in view.keys.items()}
            columns |= {name: name for name in CONTEXT_FIELDS if name in selection.fields}
            passes.append(Pass(columns, selection))
            row_of = {name: row for row, name in enumerate(selection.names, first)}
            for index, view in members:
                placed[index] = view, {own: row_of[name] for own, name in view.features.items()}
            first += len(selection.names)
        views, outputs, rows, whole = [], list[str](), list[int](), []
        for index, (table, features) in enumerate(requested):
            view, row_of = placed[index]
            computed = slice(min(row_of.values()), max(row_of.values()) + 1)
            wanted = slice(len(outputs), len(outputs) + len(features))
            views.append(ViewPlace(table.name, computed, wanted))
            prefix = f"{table.projection.name_to_use()}__" if full_names else ""
            whole += [at for at, name in enumerate(features, len(rows)) if name == WHOLE_NUMBER]
            outputs += [prefix + name for name in features]
            rows += [row_of[name] for name in features]
        key_sets = {frozenset(view.keys): requested[at][0].name for at, (view, _) in placed.items()}
        return cls(passes, views, outputs, np.array(rows, np.intp), whole, key_sets)

    def require_keys(self, given: list[str]) -> None:
        """As in stock Feast, a view needs one of its keys. What needs another is then null."""
        for keys, view in self.key_sets.items():
            if keys.isdisjoint(given):
                raise KeyError(
                    f"Missing join key values for keys: {sorted(keys)}. "
                    f"The view {view} needs them, and the request has values for {given}."
                )
