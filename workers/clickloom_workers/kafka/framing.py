"""Messages in the schema registry's framing: a schema's id, and then the payload."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any
from uuid import UUID

from confluent_kafka import Message

from clickloom_featurestore.settings.settings import Settings
from clickloom_workers.events.faults import Fault
from clickloom_workers.events.json_records import JsonRecords
from clickloom_workers.events.layouts import layout_of
from clickloom_workers.events.records import Parsed
from clickloom_workers.kafka.dead_letters import header_of

# By a frame's first byte, its length: 0 comes before a number, and 1 before a GUID.
_FRAME_BYTES = {b"\0": 5, b"\1": 17}
_ID_HEADER = "__value_schema_id"
_READERS = {"AVRO": ("avro", "AvroRecords"), "PROTOBUF": ("protobuf", "ProtobufRecords")}
_REPLAY = "run `clickloom dead-letters --replay`."
_NO_REGISTRY = Fault(
    "no schema registry",
    "the message starts as Avro or Protobuf from a schema registry does. "
    f"Set kafka.schema_registry.url, and {_REPLAY}",
)


def framed_value(message: Message) -> bytes | None:
    """A schema id in a header goes before the payload, so that a dead letter keeps it."""
    value, frame = message.value(), header_of(message, _ID_HEADER)
    return frame + value if frame and value is not None else value


class Unframer:
    def __init__(self, settings: Settings, format: str | None) -> None:
        self._layout, self._registry = layout_of(settings, format), None
        self._json = JsonRecords(self._layout.reads)
        self._readers: dict[bytes, Any] = {b"": self._json}  # by frame
        if settings.kafka.schema_registry:
            from clickloom_workers.kafka.registry import Registry

            self._registry = Registry(settings.kafka.schema_registry)

    def values(self, messages: list[Message]) -> list[bytes | None]:
        return list(map(framed_value if self._registry else Message.value, messages))

    def parse(self, numbers: Sequence[int], values: Sequence[bytes]) -> Iterator[Parsed]:
        """Plain JSON needs no frame. Raises ConnectionError while the registry is away."""
        if min(values, default=b"{") >= b"\2":
            yield from self._json.parse(numbers, values)
            return
        frames = [value[: _FRAME_BYTES.get(value[:1], 0)] for value in values]
        for frame, own, framed in _grouped(frames, numbers, values):
            reader = self._readers.get(frame) or self._new_reader(frame)
            if isinstance(reader, Fault):
                yield Parsed([], {}, dict.fromkeys(own, reader))
                continue
            self._readers[frame] = reader
            payloads = [value[len(frame) :] for value in framed]
            prefixes = [b""] if reader is self._json else list(map(reader.prefix, payloads))
            for _, alike, group in _grouped(prefixes, own, payloads):
                yield from reader.parse(alike, group)

    def _new_reader(self, frame: bytes) -> Any:
        if self._registry is None:
            return _NO_REGISTRY
        number = int.from_bytes(frame[1:])
        if len(frame) < _FRAME_BYTES[frame[:1]] or not (frame[0] or 0 < number < 1 << 31):
            return Fault("undecodable message", "it has no schema id. Check its writer.")
        schema_id = str(UUID(int=number)) if frame[0] else number
        try:
            schema, imported = self._registry.schema(schema_id)
        except LookupError:
            detail = f"the registry has no schema {schema_id}. Check kafka.schema_registry.url."
            return Fault("unknown schema", detail)
        if schema.schema_type == "JSON":
            return self._json
        extra, name = _READERS.get(schema.schema_type or "", _READERS["AVRO"])
        try:
            module = import_module(f"clickloom_workers.events.{extra}")
            return getattr(module, name)(schema, imported, self._layout)
        except ImportError as error:
            detail = f"{error}. Run: pip install 'clickloom[{extra}]', and then {_REPLAY}"
            return Fault("missing extra", detail)
        except Exception as error:  # one message must not stop the worker
            detail = f"schema {schema_id} cannot be read: {error!r:.200}. Check it."
            return Fault("unreadable schema", detail)


def _grouped(
    keys: list[bytes], numbers: Sequence[int], values: Sequence[bytes]
) -> list[tuple[bytes, Sequence[int], Sequence[bytes]]]:
    if len(set(keys)) == 1:
        return [(keys[0], numbers, values)]
    places = defaultdict[bytes, list[int]](list)
    for at, key in enumerate(keys):
        places[key].append(at)
    return [
        (key, [numbers[at] for at in own], [values[at] for at in own])
        for key, own in places.items()
    ]
