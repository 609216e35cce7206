"""What is worked out once for a list of features, and used for every request that asks for it."""

import warnings
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from feast import FeatureService, ValueType, utils
from feast.infra.online_stores.online_store import OnlineStore
from feast.infra.registry.base_registry import BaseRegistry
from feast.online_response import OnlineResponse
from feast.protos.feast.serving.ServingService_pb2 import GetOnlineFeaturesResponse
from feast.protos.feast.types.Value_pb2 import Value
from feast.type_map import python_values_to_proto_values

from clickloom_featurestore.feast_plugin.passes import Passes, Requested
from clickloom_featurestore.feast_plugin.request import EntityRows, is_text, to_columns, to_texts
from clickloom_featurestore.feast_plugin.response import Computed, MixedResponse, OwnResponse
from clickloom_featurestore.feast_plugin.source import is_ours
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.features.selection import KEYS
from clickloom_featurestore.settings.families import CONTEXT_FIELDS
from clickloom_featurestore.settings.settings import Settings

type FeatureRefs = list[str] | FeatureService
Columns = dict[str, list[Any]]


def compute(reader: OnlineReader, passes: Passes, columns: Columns) -> Computed:
    passes.require_keys([name for name, values in columns.items() if values])
    parts = []
    for sources, selection in passes.passes:
        fields = {
            field: to_texts(name, columns[name], optional=name not in KEYS)
            for field, name in sources.items()
            if name in columns
        }
        parts.append(reader.read(fields, only=selection))
    values = parts[0].values if len(parts) == 1 else np.concatenate([p.values for p in parts])
    return Computed(passes, values, int(parts[-1].times_us[0]))


class Begun(NamedTuple):
    """A request after Feast's first steps. The response so far has its keys and request data."""

    keys: dict[str, list[Value]]
    returned: set[str]
    proto: GetOnlineFeaturesResponse


class Plan:
    def __init__(
        self,
        settings: Callable[[], Settings],
        registry: BaseRegistry,
        project: str,
        features: FeatureRefs,
        full_names: bool,
    ) -> None:
        self._request = registry, project, copy(features)
        self._full_names = full_names
        (self._refs, self._on_demand, self._key_of_entity, key_types, self._join_keys, *rest) = (
            utils._get_cached_request_context(*self._request, full_names)
        )
        self._requested: Requested = rest[0]
        self.own = [each for each in self._requested if is_ours(each[0])]
        self.others = [each for each in self._requested if not is_ours(each[0])]
        if self.own:  # a request for other views alone must not need clickloom's folder
            self.passes = Passes.of(settings(), self.own, full_names)
        self._types = OnlineStore._build_feature_types(self._requested)
        self._key_names = frozenset((*self._join_keys, *self._key_of_entity))
        self._entity_names = self._key_of_entity.keys() - self._join_keys
        self._other_inputs = {*rest[2], *CONTEXT_FIELDS}  # request data, and fields that we read
        self._columns = [
            f"{view.projection.name_to_use()}__{name}" if full_names else name
            for view, names in self._requested
            for name in names
        ]
        # A key that we share with another view keeps that view's type: we read any as text.
        self._key_types = key_types | {
            view.projection.join_key_map.get(key.name, key.name): key.dtype.to_value_type()
            for view, _ in self.others
            for key in view.entity_columns
        }
        self._on_demand_inputs = {
            name
            for view in self._on_demand
            for source in view.source_feature_view_projections.values()
            for feature in source.features
            for name in (feature.name, f"{source.name_to_use()}__{feature.name}")
        }

    def columns(self, rows: EntityRows) -> Columns:
        """The request by join key, for which stock Feast also takes an entity's name."""
        columns = {}
        for name, values in to_columns(rows).items():
            if name in self._entity_names and name not in self._other_inputs:
                warnings.warn(
                    "Using entity name is deprecated. Use join_key instead.", stacklevel=1
                )
                name = self._key_of_entity[name]
            is_bytes = not {bytes, bytearray}.isdisjoint(map(type, values))
            if is_bytes and self._key_types.get(name) == ValueType.STRING:
                values = to_texts(name, values, optional=name not in KEYS)  # Feast gives "b'a1'"
            columns[name] = values
        return columns

    def own_response(self, columns: Columns, computed: Computed) -> OnlineResponse | None:
        """The response, unless it needs `begin` and `finish`."""
        if self.others or self._on_demand:
            return None
        keys = {name: values for name, values in columns.items() if name in self._key_names}
        for name, values in keys.items():
            if name not in self._join_keys or not is_text(values):
                if self._key_types.get(name) != ValueType.STRING or {*map(type, values)} != {int}:
                    return None
                keys[name] = list(map(str, values))
        return OwnResponse(keys, computed, self._types)

    def begin(self, columns: Columns) -> Begun:
        protos = {
            name: python_values_to_proto_values(each, self._key_types.get(name, ValueType.UNKNOWN))
            for name, each in columns.items()
        }
        keys, *_, returned, proto = utils._prepare_entities_to_read_from_online_store(
            *self._request, protos, self._full_names, native_entity_values=False
        )
        return Begun(keys, returned, proto)

    def inner_read(self, begun: Begun) -> tuple[Any, ...]:
        """Arguments for the inner store's `_read_features_per_fv`, which may change its lists."""
        others = [(view, list(features)) for view, features in self.others]
        return others, begun.keys, self._key_of_entity, begun.proto, self._full_names, False

    def finish(self, begun: Begun, computed: Computed, with_versions: bool) -> OnlineResponse:
        proto, types = begun.proto, self._types
        names = proto.metadata.feature_names.val
        order = [name for name in names if name in begun.keys] + self._columns
        if self._on_demand:
            for name, vector in zip(computed.passes.outputs, computed.vectors(), strict=True):
                if name in self._on_demand_inputs:
                    names.append(name)
                    proto.results.add().MergeFromString(vector)
            made = utils._augment_response_with_on_demand_transforms(
                proto, self._refs, self._on_demand, self._full_names, feature_types=types
            )
            types = {name: kind for name, kind in types.items() if name not in made}
        for view, _ in self._requested if with_versions else ():
            proto.metadata.feature_view_metadata.add(
                name=view.projection.name_alias or view.name,
                version=view.current_version_number or 0,
            )
        utils._drop_unneeded_columns(proto, begun.returned)
        returned = [name for name in dict.fromkeys([*order, *names]) if name in begun.returned]
        return MixedResponse(OnlineResponse(proto, types), computed, returned)
