"""Protobuf payloads to columns, with no generated classes."""

import re
from base64 import b64decode
from collections.abc import Iterator, Sequence
from itertools import chain, compress, islice
from operator import attrgetter
from typing import Any

import confluent_kafka.schema_registry.protobuf  # noqa: F401  (loads the built-in .proto files)
from confluent_kafka.schema_registry import Schema
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from clickloom_workers.events.faults import undecodable
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.records import RECORD_TYPE, SLICE_RECORDS, UNSET, Parsed, parse_each

_ROOT = "clickloom-root.proto"
_LEAST_US = 10**14  # in 1973; an earlier time would be read in another unit
_NO_VALUE = ("UNSPECIFIED", "UNKNOWN")


class ProtobufRecords:
    def __init__(self, schema: Schema, imported: dict[str, Schema], layout: Layout) -> None:
        self._schemas, self._pool = imported | {_ROOT: schema}, descriptor_pool.DescriptorPool()
        self._layout, self._files = layout, dict[str, Any]()
        self._add(_ROOT)

    def prefix(self, payload: bytes) -> bytes:
        """The count and indexes that say which of the file's messages this is: zigzag varints."""
        end, left = 1, payload[0] // 2 if payload else 0
        while left and end < len(payload):
            left, end = left - (payload[end] < 128), end + 1
        return payload[:end]

    def parse(self, numbers: Sequence[int], payloads: Sequence[bytes]) -> Iterator[Parsed]:
        prefix = self.prefix(payloads[0])
        try:
            kind = self._class_of(prefix)
        except Exception as error:
            yield Parsed([], {}, dict.fromkeys(numbers, undecodable(error)))
            return
        for start in range(0, len(payloads), SLICE_RECORDS):
            part = slice(start, start + SLICE_RECORDS)
            bodies = [payload[len(prefix) :] for payload in payloads[part]]
            kept, messages, faults = parse_each(kind.FromString, undecodable, numbers[part], bodies)
            types = {RECORD_TYPE: self._record_types(messages, kind.DESCRIPTOR)}
            yield Parsed(kept, self._columns(messages, kind.DESCRIPTOR) | types, faults)

    def _class_of(self, prefix: bytes) -> Any:
        varints = re.findall(rb"[\x80-\xff]{0,4}[\x00-\x7f]", prefix[1:]) or [b""]
        first, *nested = (
            sum((byte & 127) << 7 * at for at, byte in enumerate(each)) // 2 for each in varints
        )
        found = self._files[_ROOT].message_type[first]
        name = f"{self._files[_ROOT].package}.{found.name}".lstrip(".")
        for index in nested:
            found = found.nested_type[index]
            name += f".{found.name}"
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(name))

    def _add(self, name: str) -> None:
        if name in self._schemas:
            serialized = b64decode(self._schemas[name].schema_str or "")
        else:
            serialized = descriptor_pool.Default().FindFileByName(name).serialized_pb
        file = self._files[name] = FileDescriptorProto.FromString(serialized)
        file.name = name
        for dependency in file.dependency:
            if dependency not in self._files:
                self._add(dependency)
        self._pool.Add(file)

    def _record_types(self, messages: list[Any], descriptor: Any) -> list[str | None]:
        """By the message's name, and those of the messages that its oneofs hold."""
        choices: list[Any] = [((descriptor.name, (descriptor.name,)),)] * len(messages)
        for oneof in descriptor.oneofs:
            names = {
                each.name: each.message_type.name for each in oneof.fields if each.message_type
            }
            for at, message in enumerate(messages) if len(names) > 1 else ():
                if name := names.get(message.WhichOneof(oneof.name)):
                    choices[at] += ((name, tuple(names.values())),)
        types = {each: self._layout.record_type(each) for each in set(choices)}
        return list(map(types.get, choices))

    def _columns(self, messages: list[Any], descriptor: Any) -> dict[str, list[Any]]:
        wanted = (field for field in descriptor.fields if self._layout.reads(field.name))
        return {field.name: self._column(messages, field) for field in wanted}

    def _column(self, messages: list[Any], field: Any) -> list[Any]:
        values = list(map(attrgetter(field.name), messages))
        if field.message_type and field.message_type.GetOptions().map_entry:
            flat = [value for entries in values for value in entries.values()]
            items = iter(self._plain(flat, field.message_type.fields_by_name["value"]))
            return [{key: next(items) for key in entries} for entries in values]
        if field.is_repeated:
            items = iter(self._plain(list(chain.from_iterable(values)), field))
            return [list(islice(items, len(each))) for each in values]
        if field.has_presence and field.default_value != "":
            present = [message.HasField(field.name) for message in messages]
            items = iter(self._plain(list(compress(values, present)), field))
            return [next(items) if each else None for each in present]
        if field.enum_type or field.default_value == "":
            return self._plain(values, field)
        # proto3 sends no zero. Taken as a value, it would give all anonymous users one id.
        ours, zero = self._layout.field_of(field.name), field.type == field.TYPE_BOOL and "false"
        is_used = ours == "clicked" or (ours == "position" and self._layout.first_position == 0)
        return [each or (UNSET if is_used else zero or None) for each in values]

    def _plain(self, values: list[Any], field: Any) -> list[Any]:
        if field.enum_type:
            names = {v.number: v.name for v in field.enum_type.values}
            names |= {number: None for number, name in names.items() if name.endswith(_NO_VALUE)}
            return [names.get(value, value) for value in values]
        if not (values and (kind := field.message_type)):
            return values
        if kind.full_name == "google.protobuf.Timestamp":
            return [max(time.seconds * 10**6 + time.nanos // 1000, _LEAST_US) for time in values]
        if kind.file.name == "google/protobuf/wrappers.proto":
            return [wrapper.value for wrapper in values]
        if kind.file.name == "google/protobuf/struct.proto":
            return list(map(json_format.MessageToDict, values))
        columns = self._columns(values, kind)
        rows = zip(*columns.values(), strict=True) if columns else [()] * len(values)
        return [dict(zip(columns, row, strict=True)) for row in rows]
