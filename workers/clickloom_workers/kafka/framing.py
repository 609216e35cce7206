"""Messages in the schema registry's framing: a zero byte, a schema's id, and then the payload.

Each becomes JSON, so that every format gets the same field mapping and the same checks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.decoding import rejects_of
from clickloom_workers.events.faults import Fault, Faults
from clickloom_workers.events.layouts import layout_of
from clickloom_workers.events.limits import MAX_RECORD_BYTES
from clickloom_workers.events.messages import DecodedMessages

_HEADER_BYTES = 5
_NO_REGISTRY = Fault(
    "no schema registry",
    "the message starts as Avro or Protobuf from a schema registry does. "
    "Set kafka.schema_registry.url, and run `clickloom dead-letters --replay`.",
)


class _ToJson(Protocol):
    def usual(self, payloads: list[bytes]) -> list[bytes]:
        """The fast path. A payload that it cannot convert gives b"", and goes to `one`."""

    def one(self, payload: bytes) -> bytes: ...


class _Json:
    def usual(self, payloads: list[bytes]) -> list[bytes]:
        return payloads

    def one(self, payload: bytes) -> bytes:
        return payload


class Unframed(NamedTuple):
    values: list[bytes | None]
    texts: list[bytes | None]  # empty where there is a fault, so that the decoder rejects it
    faults: Faults

    def with_originals(
        self, decoded: DecodedMessages, place: Callable[[int], str]
    ) -> DecodedMessages:
        """Rejects get back the bytes that came, so that they can be replayed."""
        rejected = decoded.rejected_at.tolist()
        if not any(_is_framed(self.values[at]) for at in rejected):
            return decoded
        faults: Faults = {}
        for at, row in zip(rejected, decoded.rejects.iter_rows(named=True), strict=True):
            found = Fault(row["cause"], row["detail"].removeprefix(f"{row['place']}: "))
            unread = self.texts is self.values and _is_framed(self.values[at])
            faults[at] = _NO_REGISTRY if unread else self.faults.get(at, found)
        rejects = rejects_of(faults, place, lambda at: (self.values[at] or b"")[:MAX_RECORD_BYTES])
        return replace(decoded, rejects=rejects)


class Unframer:
    def __init__(self, settings: Settings, format: str | None) -> None:
        self._layout, self._registry = layout_of(settings, format), None
        self._readers: dict[bytes, _ToJson] = {}  # by header
        if settings.kafka.schema_registry:
            with _needing("registry"):
                from clickloom_workers.kafka.registry import Registry
            self._registry = Registry(settings.kafka.schema_registry)

    def unframe(self, values: list[bytes | None]) -> Unframed:
        """Plain JSON passes as it is. Raises ConnectionError while the registry is away."""
        if self._registry is None:
            return Unframed(values, values, {})
        texts, faults, groups = list(values), Faults(), defaultdict[bytes, list[int]](list)
        for at, value in enumerate(values):
            if value and not value[0]:
                groups[value[:_HEADER_BYTES]].append(at)
        for header, places in groups.items():
            fault = None if header in self._readers else self._load_schema(header)
            payloads = [(values[at] or b"")[_HEADER_BYTES:] for at in places]
            usual = [b""] * len(places) if fault else self._readers[header].usual(payloads)
            for at, payload, text in zip(places, payloads, usual, strict=True):
                found = text or fault or self._read_one(header, payload)
                if isinstance(found, Fault):
                    texts[at], faults[at] = b"", found
                else:
                    texts[at] = found
        return Unframed(values, texts, faults)

    def _read_one(self, header: bytes, payload: bytes) -> bytes | Fault:
        try:
            return self._readers[header].one(payload)
        except Exception as error:  # the libraries raise many kinds on bad bytes
            detail = f"the message does not fit schema {_id(header)}: {error!r:.200}."
            return Fault("undecodable message", f"{detail} Check its writer.")

    def _load_schema(self, header: bytes) -> Fault | None:
        assert self._registry is not None
        if len(header) < _HEADER_BYTES or not 0 < _id(header) < 1 << 31:
            return Fault("undecodable message", "it has no schema id. Check its writer.")
        try:
            schema, imported = self._registry.schema(_id(header))
        except LookupError:
            detail = f"the registry has no schema {_id(header)}. Check kafka.schema_registry.url."
            return Fault("unknown schema", detail)
        try:
            if schema.schema_type == "JSON":
                self._readers[header] = _Json()
            elif schema.schema_type == "PROTOBUF":
                with _needing("protobuf"):
                    from clickloom_workers.events.protobuf import ProtobufToJson
                self._readers[header] = ProtobufToJson(schema, imported, self._layout)
            else:
                with _needing("avro"):
                    from clickloom_workers.events.avro import AvroToJson
                self._readers[header] = AvroToJson(schema, imported, self._layout)
        except ClickloomError as error:  # one message must not stop the worker
            return Fault("missing extra", f"{error} and then `clickloom dead-letters --replay`.")
        except Exception as error:
            detail = f"schema {_id(header)} cannot be read: {error!r:.200}. Check it."
            return Fault("unreadable schema", detail)
        return None


def _is_framed(value: bytes | None) -> bool:
    return value is not None and value.startswith(b"\0")


def _id(header: bytes) -> int:
    return int.from_bytes(header[1:])


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ClickloomError(
            f"This needs the {extra} extra ({error}). Run: pip install 'clickloom[{extra}]'"
        ) from error
