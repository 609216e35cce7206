"""The kernels against the formats' own libraries, on whole messages and on damaged ones."""

import json
import random
import tracemalloc
import uuid
from base64 import b64encode
from io import BytesIO

import fastavro
import pytest
from confluent_kafka.schema_registry import Schema
from google.protobuf import (
    descriptor_pool,
    message_factory,
    text_format,
    timestamp_pb2,
    wrappers_pb2,
)
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from clickloom_workers.events.avro import AvroToJson
from clickloom_workers.events.layouts import layout_of
from clickloom_workers.events.protobuf import ProtobufToJson
from tests.workers.reading.samples import START_S, decode, settings_with

INPUT = {"fields": {"geo": "place.code", "device": "extras.device"}, "first_position": 0}
LAYOUT = layout_of(settings_with(**INPUT))


def record(name, **fields):
    listed = [{"name": key, "type": type} for key, type in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


AVRO = record(
    "Page",
    price="double",
    request_id={"type": "string", "logicalType": "uuid"},
    timestamp={"type": "long", "logicalType": "timestamp-millis"},
    query=["null", "string"],
    user_id=["null", "long"],
    age=["null", "int", "double"],
    gender={"type": "enum", "name": "Gender", "symbols": ["F", "M"]},
    interests={"type": "array", "items": "string"},
    extras={"type": "map", "values": "string"},
    trail=["null", record("Step", blob="bytes", next=["null", "Step"])],
    place=record("Place", area="float", code="string"),
    ads={"type": "array", "items": record("Ad", ad_id="long", clicked="boolean", bid="double")},
)
PROTO = """name: "page.proto" syntax: "proto3"
    dependency: ["google/protobuf/timestamp.proto", "google/protobuf/wrappers.proto"]
    enum_type { name: "Gender" value { name: "UNKNOWN" number: 0 } value { name: "F" number: 1 } }
    message_type { name: "Page"
        field { name: "price" number: 1 type: TYPE_DOUBLE }
        field { name: "request_id" number: 2 type: TYPE_STRING }
        field { name: "timestamp" number: 3 type_name: ".google.protobuf.Timestamp" }
        field { name: "query" number: 4 type: TYPE_STRING }
        field { name: "user_id" number: 5 type: TYPE_SINT64 }
        field { name: "age" number: 6 type_name: ".google.protobuf.Int32Value" }
        field { name: "gender" number: 7 type_name: ".Gender" }
        field { name: "interests" number: 8 type: TYPE_STRING label: LABEL_REPEATED }
        field { name: "occupation" number: 9 type: TYPE_UINT32 label: LABEL_REPEATED }
        field { name: "place" number: 10 type_name: ".Place" }
        field { name: "ads" number: 300 type_name: ".Ad" label: LABEL_REPEATED } }
    message_type { name: "Place" field { name: "area" number: 1 type: TYPE_FLOAT }
        field { name: "code" number: 2 type: TYPE_STRING } }
    message_type { name: "Ad" field { name: "ad_id" number: 1 type: TYPE_INT64 }
        field { name: "clicked" number: 2 type: TYPE_BOOL }
        field { name: "bid" number: 3 type: TYPE_DOUBLE }
        field { name: "position" number: 4 type: TYPE_INT32 } }"""


def page(rng):
    def text():
        return "".join(rng.choices('ab {["\\\n\r\t\0é😀', k=rng.randrange(6)))

    def whole():
        return rng.choice([1, -1, 10, 999, 10**18, 2**63 - 1, -(2**63), rng.getrandbits(40)])

    ads = range(rng.randrange(4))
    return {
        "price": rng.random(),
        "request_id": str(uuid.UUID(int=rng.getrandbits(128))),
        "query": rng.choice([None, text()]),
        "user_id": rng.choice([None, whole()]),
        "interests": [text() for _ in range(rng.randrange(3))],
        "place": {"area": 1.5, "code": text()},
        "ads": [{"ad_id": whole(), "clicked": rng.random() < 0.5, "bid": 0.5} for _ in ads],
    }


def avro(rng):
    schema = fastavro.parse_schema(AVRO)

    def write(age=None):
        own = {"timestamp": START_S * 1000 + rng.randrange(9999), "age": age, "gender": "M"}
        own["extras"] = rng.choice([{}, {"a": "b", "device": "phone"}])
        own["trail"] = rng.choice([None, {"blob": b"\xff{", "next": {"blob": b"", "next": None}}])
        fastavro.schemaless_writer(stream := BytesIO(), schema, page(rng) | own)
        return stream.getvalue()

    return AvroToJson(Schema(json.dumps(AVRO)), {}, LAYOUT), write, 34.5


def protobuf(rng):
    pool = descriptor_pool.DescriptorPool()
    for module in (timestamp_pb2, wrappers_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.Add(file := text_format.Parse(PROTO, FileDescriptorProto()))
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName("Page"))

    def write(age=None):
        own = {"timestamp": {"seconds": START_S, "nanos": rng.choice([0, 123456789])}}
        own |= {"gender": rng.randrange(2), "occupation": [0, 300, 7][: rng.randrange(4)]}
        message = kind(**page(rng) | own, age=None if age is None else {"value": age})
        for position, ad in enumerate(message.ads):
            ad.position = position
        return b"\0" + message.SerializeToString()

    schema = Schema(b64encode(file.SerializeToString()).decode())
    return ProtobufToJson(schema, {}, LAYOUT), write, 0


def outcome(texts):
    found = decode(texts, **INPUT)
    return found.events, found.causes, found.ignored


@pytest.mark.parametrize("format", [avro, protobuf])
def test_usual_messages_read_as_the_library_reads_them_and_others_are_declined(format):
    rng = random.Random(0)
    reader, write, odd_age = format(rng)
    payloads = [write(rng.choice([None, 34, -1])) for _ in range(300)]
    declined, *texts = reader.usual([write(odd_age), *payloads])
    assert all(texts) and not declined
    assert outcome(texts) == outcome(list(map(reader.one, payloads)))
    assert len(outcome(texts)[0]) > 300


@pytest.mark.parametrize("format", [avro, protobuf])
def test_damaged_message_is_declined_or_reads_as_the_library_reads_it(format, count=3000):
    rng, payloads = random.Random(0), []
    reader, write, _ = format(rng)
    for payload in (write(34) for _ in range(count)):
        at, piece = rng.randrange(len(payload)), rng.randbytes(rng.randrange(2))
        payloads.append(payload[:at] + piece + payload[at + rng.choice([0, 1, 1, 999]) :])
    texts = reader.usual(payloads)
    pairs = [(text, reader.one(each)) for text, each in zip(texts, payloads, strict=True) if text]
    assert count / 10 < len(pairs) < count * 0.9
    assert outcome([ours for ours, _ in pairs]) == outcome([theirs for _, theirs in pairs])


def test_avro_map_as_the_whole_message_keeps_its_fractions():
    schema = {"type": "map", "values": ["string", "double"]}
    fastavro.schemaless_writer(stream := BytesIO(), schema, sent := {"ad_id": "a", "age": 34.5})
    reader = AvroToJson(Schema(json.dumps(schema)), {}, LAYOUT)
    (text,) = reader.usual([stream.getvalue()])
    assert json.loads(text or reader.one(stream.getvalue())) == sent


def test_large_schema_takes_no_memory_for_each_message():
    symbols = [f"symbol_{at:040}" for at in range(10_000)]
    schema = record("Page", geo={"type": "enum", "name": "Geo", "symbols": symbols})
    reader = AvroToJson(Schema(json.dumps(schema)), {}, layout_of(settings_with()))
    reader.usual([b"\2"])
    tracemalloc.start()
    texts, peak = reader.usual([b"\2"] * 2000), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert {json.loads(text)["geo"] for text in texts} == {symbols[1]}
    assert peak < 16 << 20


@pytest.mark.parametrize("index", [b"\x7e", b"\xff" * 4 + b"\x0f", b"\xff" * 10 + b"\x01"])
def test_protobuf_index_of_no_message_is_declined_alone(index):
    reader, write, _ = protobuf(random.Random(0))
    declined, text = reader.usual([b"\2" + index, write(34)])
    assert text and not declined
