"""Feast responses that keep our values as an array, and build only the form that is asked for."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from feast import ValueType, utils
from feast.online_response import TIMESTAMP_POSTFIX, OnlineResponse
from feast.protos.feast.serving.ServingService_pb2 import FieldStatus, GetOnlineFeaturesResponse
from feast.protos.feast.types.Value_pb2 import Value
from google.protobuf.timestamp_pb2 import Timestamp

from clickloom_featurestore.feast_plugin.passes import Passes, ViewPlace
from clickloom_models.jit import Array

Vector = GetOnlineFeaturesResponse.FeatureVector
# One entry of FeatureVector.values on the wire. A null is its first two bytes, with a size of 0.
_WIRE_VALUE = np.dtype([("tag", "u1"), ("size", "u1"), ("double_tag", "u1"), ("double", "<f8")])


class Computed(NamedTuple):
    passes: Passes
    values: Array  # float64 [feature, row] of all the passes; NaN is null
    now_us: int

    def lists(self) -> list[list[Any]]:
        """Each output's values as Python's."""
        values = self.values.take(self.passes.rows, axis=0)
        objects = np.empty(values.shape, object)  # all None
        np.copyto(objects, values, where=values == values)
        lists = objects.tolist()
        for at in self.passes.whole_numbers:
            lists[at] = [value and int(value) for value in lists[at]]
        return lists

    def found(self, view: ViewPlace) -> list[bool]:
        """A row is found if any feature of the view has a value."""
        return np.logical_or.reduce(np.isfinite(self.values[view.computed])).tolist()

    def to_dict(self, include_event_timestamps: bool) -> dict[str, list[Any]]:
        outputs = self.passes.outputs
        columns = dict(zip(outputs, self.lists(), strict=True))
        for view in self.passes.views if include_event_timestamps else ():
            seconds = [self.now_us // 1_000_000 * found for found in self.found(view)]
            columns |= {name + TIMESTAMP_POSTFIX: seconds.copy() for name in outputs[view.wanted]}
        return columns

    def vectors(self) -> list[bytes]:
        """Each output as a serialized FeatureVector, with no message made for any value."""
        values = self.values.take(self.passes.rows, axis=0)
        wire = np.empty(values.shape, _WIRE_VALUE)
        known = values == values
        wire["tag"], wire["size"], wire["double_tag"], wire["double"] = 10, 9 * known, 41, values
        kept = np.repeat(known[:, :, None], _WIRE_VALUE.itemsize, axis=2)
        kept[:, :, :2] = True
        data = wire.view(np.uint8).ravel()[kept.ravel()].tobytes()
        stops = (2 + wire["size"]).sum(axis=1).cumsum().tolist()
        vectors = [data[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
        for at in self.passes.whole_numbers:
            numbers = (Value(int64_val=int(n)) if n == n else Value() for n in values[at].tolist())
            vectors[at] = Vector(values=numbers).SerializeToString()
        now = Timestamp()
        now.FromMicroseconds(self.now_us)
        stamps = [Vector(event_timestamps=[at]).SerializeToString() for at in (Timestamp(), now)]
        statuses = FieldStatus.NOT_FOUND, FieldStatus.PRESENT
        for view in self.passes.views:
            found = self.found(view)
            rest = Vector(statuses=map(statuses.__getitem__, found)).SerializeToString()
            rest += b"".join(map(stamps.__getitem__, found))
            vectors[view.wanted] = [vector + rest for vector in vectors[view.wanted]]
        return vectors


def _pick(columns: dict[str, Any], names: Iterable[str], with_timestamps: bool) -> dict[str, Any]:
    postfixes = ("", TIMESTAMP_POSTFIX) if with_timestamps else ("",)
    return {name + end: columns[name + end] for name in names for end in postfixes}


class OwnResponse(OnlineResponse):
    """Text keys, then our features. `to_df` and `to_arrow` are Feast's own, on `to_dict`."""

    def __init__(
        self,
        keys: dict[str, list[str]],
        computed: Computed,
        types: dict[str, ValueType],
    ) -> None:
        self._keys, self._computed, self._feature_types = keys, computed, types

    def to_dict(self, include_event_timestamps: bool = False) -> dict[str, Any]:
        columns: dict[str, Any] = {name: texts.copy() for name, texts in self._keys.items()}
        columns.update(self._computed.to_dict(include_event_timestamps))
        if not include_event_timestamps:
            return columns
        columns |= {name + TIMESTAMP_POSTFIX: [0] * len(each) for name, each in self._keys.items()}
        return _pick(columns, [*self._keys, *self._computed.passes.outputs], True)

    @cached_property
    def proto(self) -> GetOnlineFeaturesResponse:
        proto = GetOnlineFeaturesResponse()
        keys = {name: [Value(string_val=t) for t in texts] for name, texts in self._keys.items()}
        utils._populate_result_rows_from_columnar(proto, keys)
        proto.metadata.feature_names.val.extend(self._computed.passes.outputs)
        for vector in self._computed.vectors():
            proto.results.add().MergeFromString(vector)
        return proto


class MixedResponse(OnlineResponse):
    """The columns in `names`: from a stock response if it has them, else ours."""

    def __init__(self, stock: OnlineResponse, computed: Computed, names: list[str]) -> None:
        self._stock, self._computed, self._names = stock, computed, names
        self._feature_types = stock._feature_types

    def to_dict(self, include_event_timestamps: bool = False) -> dict[str, Any]:
        columns = self._computed.to_dict(include_event_timestamps)
        columns |= self._stock.to_dict(include_event_timestamps)
        return _pick(columns, self._names, include_event_timestamps)

    @cached_property
    def proto(self) -> GetOnlineFeaturesResponse:
        stock, own = self._stock.proto, map(Vector.FromString, self._computed.vectors())
        vectors = dict(zip(self._computed.passes.outputs, own, strict=True))
        vectors.update(zip(stock.metadata.feature_names.val, stock.results, strict=True))
        proto = GetOnlineFeaturesResponse(
            metadata=stock.metadata, results=[vectors[name] for name in self._names]
        )
        proto.metadata.feature_names.val[:] = self._names
        return proto
