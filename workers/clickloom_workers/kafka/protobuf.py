"""Protobuf payloads to JSON, with no generated classes."""

from base64 import b64decode
from collections.abc import Callable, Mapping
from typing import Any

import confluent_kafka.schema_registry.protobuf  # noqa: F401  (loads the built-in .proto files)
import msgspec
from confluent_kafka.schema_registry import Schema
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import Message

from clickloom_workers.reading.layouts import Layout, fold

_ROOT = "clickloom-root.proto"
_NO_VALUE = ("UNSPECIFIED", "UNKNOWN")


class ProtobufToJson:
    def __init__(self, schema: Schema, imported: dict[str, Schema], layout: Layout) -> None:
        self._schemas, self._pool = imported | {_ROOT: schema}, descriptor_pool.DescriptorPool()
        self._files: dict[str, Any] = {}
        self._add(_ROOT)
        paths = (*layout.paths.get("position", ()), *layout.ad_paths.get("position", ()))
        from_zero = paths if layout.first_position == 0 else ()
        self._positions = {fold(path.rpartition(".")[2]) for path in from_zero}
        self._classes: dict[tuple[int, ...], Any] = {}
        self._converters: dict[type, Callable[[Any], Any]] = {}
        self._encode = msgspec.json.Encoder(enc_hook=self._plain).encode

    def __call__(self, payload: bytes) -> bytes:
        path, start = ((0,), 1) if payload[0] == 0 else _message_path(payload)
        if path not in self._classes:
            found = self._files[_ROOT].message_type[path[0]]
            name = f"{self._files[_ROOT].package}.{found.name}".lstrip(".")
            for index in path[1:]:
                found = found.nested_type[index]
                name += f".{found.name}"
            descriptor = self._pool.FindMessageTypeByName(name)
            self._classes[path] = message_factory.GetMessageClass(descriptor)
        return self._encode(self._classes[path].FromString(payload[start:]))

    def _add(self, name: str) -> None:
        if name in self._files:
            return
        if name in self._schemas:
            serialized = b64decode(self._schemas[name].schema_str or "")
        else:
            serialized = descriptor_pool.Default().FindFileByName(name).serialized_pb
        file = self._files[name] = FileDescriptorProto.FromString(serialized)
        file.name = name
        for dependency in file.dependency:
            self._add(dependency)
        self._pool.Add(file)

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if kind not in self._converters:
            container = dict if isinstance(value, Mapping) else list
            is_message = isinstance(value, Message)
            self._converters[kind] = self._converter(value.DESCRIPTOR) if is_message else container
        return self._converters[kind](value)

    def _converter(self, descriptor: Any) -> Callable[[Any], Any]:
        if descriptor.full_name == "google.protobuf.Timestamp":
            return lambda time: time.seconds * 1_000_000 + time.nanos // 1000
        if descriptor.file.name == "google/protobuf/wrappers.proto":
            return lambda wrapper: wrapper.value
        if descriptor.file.name == "google/protobuf/struct.proto":
            return json_format.MessageToDict
        # proto3 does not send a zero. Taken as a value, it would give all anonymous users one id.
        zeros = {
            field.name: field.default_value
            for field in descriptor.fields
            if not (field.has_presence or field.is_repeated)
            and (field.enum_type or field.type == field.TYPE_BOOL or self._is_position(field))
        }
        enums = {
            field.name: {
                each.number: None if each.name.endswith(_NO_VALUE) else each.name
                for each in field.enum_type.values
            }
            for field in descriptor.fields
            if field.enum_type
        }

        def convert(message: Any) -> dict[str, Any]:
            record = zeros | {field.name: value for field, value in message.ListFields()}
            for key in enums.keys() & record.keys():
                names, value = enums[key], record[key]
                is_one = isinstance(value, int)
                record[key] = names.get(value, value) if is_one else list(map(names.get, value))
            return record

        return convert

    def _is_position(self, field: Any) -> bool:
        return fold(field.name) in self._positions


def _message_path(payload: bytes) -> tuple[tuple[int, ...], int]:
    """Which of the file's messages this is, and where it starts. The varints are zigzag."""
    numbers: list[int] = []
    number = shift = 0
    for end, byte in enumerate(payload[:256], 1):
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            numbers.append(number >> 1)
            number = shift = 0
            if len(numbers) > numbers[0]:
                return tuple(numbers[1:]), end
    raise ValueError("the message indexes do not end")
