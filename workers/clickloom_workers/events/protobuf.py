"""Protobuf payloads to JSON, with no generated classes."""

from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import confluent_kafka.schema_registry.protobuf  # noqa: F401  (loads the built-in .proto files)
import msgspec
from confluent_kafka.schema_registry import Schema
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import Message

from clickloom_workers.events.layouts import Layout, normalize_name
from clickloom_workers.events.protobuf_kernel import protobuf_kernel

_ROOT = "clickloom-root.proto"
_NO_VALUE = ("UNSPECIFIED", "UNKNOWN")


class ProtobufToJson:
    def __init__(self, schema: Schema, imported: dict[str, Schema], layout: Layout) -> None:
        self._schemas, self._pool = imported | {_ROOT: schema}, descriptor_pool.DescriptorPool()
        self._files: dict[str, Any] = {}
        self._add(_ROOT)
        paths = (*layout.paths.get("position", ()), *layout.ad_paths.get("position", ()))
        from_zero = paths if layout.first_position == 0 else ()
        self._positions = {normalize_name(path.rpartition(".")[2]) for path in from_zero}
        self._layout = layout
        self._class_of, self._kernel_of = lru_cache(self._find_class), lru_cache(self._make_kernel)
        self._converters: dict[type, Callable[[Any], Any]] = {}
        self._encode = msgspec.json.Encoder(enc_hook=self._plain).encode

    def usual(self, payloads: list[bytes]) -> list[bytes]:
        groups, texts = defaultdict[bytes, list[int]](list), [b""] * len(payloads)
        for at, payload in enumerate(payloads):
            try:  # noqa: SIM105  (suppress would double the cost)
                groups[_indexes(payload)].append(at)
            except ValueError:
                pass
        for indexes, places in groups.items():
            try:
                transcode = self._kernel_of(indexes)
            except IndexError:  # the file has no such message
                continue
            found = transcode([payloads[at][len(indexes) :] for at in places])
            for at, text in zip(places, found, strict=True):
                texts[at] = text
        return texts

    def one(self, payload: bytes) -> bytes:
        indexes = _indexes(payload)
        return self._encode(self._class_of(indexes).FromString(payload[len(indexes) :]))

    def _find_class(self, indexes: bytes) -> Any:
        first, *nested = _message_path(indexes)[0] or (0,)
        found = self._files[_ROOT].message_type[first]
        name = f"{self._files[_ROOT].package}.{found.name}".lstrip(".")
        for index in nested:
            found = found.nested_type[index]
            name += f".{found.name}"
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(name))

    def _make_kernel(self, indexes: bytes) -> Callable[[list[bytes]], list[bytes]]:
        descriptor = self._class_of(indexes).DESCRIPTOR
        return protobuf_kernel(descriptor, self._layout, self._zeros_of, _names_of)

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
        zeros = self._zeros_of(descriptor)
        enums = {
            each.name: _names_of(each.enum_type) for each in descriptor.fields if each.enum_type
        }

        def convert(message: Any) -> dict[str, Any]:
            record = {field.name: value for field, value in message.ListFields()}
            for key in enums.keys() & record.keys():
                names, value = enums[key], record[key]
                is_one = isinstance(value, int)
                record[key] = names.get(value, value) if is_one else list(map(names.get, value))
            return zeros | record

        return convert

    def _zeros_of(self, descriptor: Any) -> dict[str, Any]:
        """proto3 sends no zero. Taken as a value, it would give all anonymous users one id."""
        return {
            field.name: _names_of(field.enum_type)[0] if field.enum_type else field.default_value
            for field in descriptor.fields
            if not (field.has_presence or field.is_repeated)
            and (field.enum_type or field.type == field.TYPE_BOOL or self._is_position(field))
        }

    def _is_position(self, field: Any) -> bool:
        return normalize_name(field.name) in self._positions


def _names_of(enum: Any) -> dict[int, str | None]:
    return {
        each.number: None if each.name.endswith(_NO_VALUE) else each.name for each in enum.values
    }


def _indexes(payload: bytes) -> bytes:
    """What a payload starts with. A zero stands for the file's first message."""
    return b"\0" if payload.startswith(b"\0") else payload[: _message_path(payload)[1]]


def _message_path(payload: bytes) -> tuple[tuple[int, ...], int]:
    """Which of the file's messages this is, and where it starts. The varints are zigzag."""
    numbers: list[int] = []
    number = shift = 0
    for end, byte in enumerate(payload[:256], 1):
        number, shift = number | (byte & 127) << shift, shift + 7
        if number >> 32:
            raise ValueError("a message index is too large")
        if byte < 128:
            numbers.append(number >> 1)
            number = shift = 0
            if len(numbers) > numbers[0]:
                return tuple(numbers[1:]), end
    raise ValueError("the message indexes do not end")
