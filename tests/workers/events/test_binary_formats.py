"""Avro and Protobuf, written by their own libraries."""

import json
import random
import uuid
from base64 import b64encode
from decimal import Decimal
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

from clickloom_workers.events.avro import AvroRecords
from clickloom_workers.events.batch import Kind
from clickloom_workers.events.layouts import layout_of
from clickloom_workers.events.messages import MessageDecoder
from clickloom_workers.events.protobuf import ProtobufRecords
from tests.workers.reading.samples import START_S, Outcome, decode, settings_with

PAGE_INPUT = {"fields": {"geo": "place.code", "device": "extras.device"}}


def record(name, **fields):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": k, "type": v} for k, v in fields.items()],
    }


def read(reader_class, schema, payloads, default_kind=None, **input_settings):
    settings = settings_with(**input_settings)
    reader = reader_class(Schema(schema), {}, layout_of(settings))

    def parse(numbers, values):
        for prefix in {reader.prefix(value) for value in values}:
            own = [at for at in numbers if reader.prefix(values[at]) == prefix]
            yield from reader.parse(own, [values[at] for at in own])

    return Outcome().commit(
        MessageDecoder(settings, None, parse).decode(payloads, str, default_kind)
    )


def avro_payload(schema, value):
    fastavro.schemaless_writer(stream := BytesIO(), schema, value)
    return stream.getvalue()


def read_avro(schema, values, *arguments, **input_settings):
    payloads = [each if isinstance(each, bytes) else avro_payload(schema, each) for each in values]
    return read(AvroRecords, json.dumps(schema), payloads, *arguments, **input_settings)


def protobuf_classes(text):
    pool = descriptor_pool.DescriptorPool()
    for module in (timestamp_pb2, wrappers_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.Add(
        file := text_format.Parse(f'name: "a.proto" syntax: "proto3" {text}', FileDescriptorProto())
    )
    found = (pool.FindMessageTypeByName(each.name) for each in file.message_type)
    return b64encode(file.SerializeToString()).decode(), list(
        map(message_factory.GetMessageClass, found)
    )


def read_protobuf(text, messages, *arguments, **input_settings):
    """Each message is its index in the file, and its fields."""
    schema, classes = protobuf_classes(text)
    payloads = [
        bytes([2, 2 * at]) + classes[at](**fields).SerializeToString() for at, fields in messages
    ]
    return read(ProtobufRecords, schema, payloads, *arguments, **input_settings)


AVRO = record(
    "Page",
    price="double",
    request_id={"type": "string", "logicalType": "uuid"},
    timestamp={"type": "long", "logicalType": "timestamp-millis"},
    query=["null", "string"],
    user_id=["long", "null"],
    gender={"type": "enum", "name": "Gender", "symbols": ["F", "M"]},
    interests={"type": "array", "items": "string"},
    extras={"type": "map", "values": "string"},
    place=record("Place", area="float", code="string"),
    home=["null", "Place"],
    ads={"type": "array", "items": record("Ad", ad_id="long", clicked="boolean")},
)
RECURSIVE = AVRO | {"fields": [*AVRO["fields"], {"name": "next", "type": ["null", "Page"]}]}
PROTO = """dependency: ["google/protobuf/timestamp.proto", "google/protobuf/wrappers.proto"]
    enum_type { name: "Gender" value { name: "UNKNOWN" number: 0 } value { name: "F" number: 1 } }
    message_type { name: "Page"
        nested_type { name: "ExtrasEntry" options { map_entry: true }
            field { name: "key" number: 1 type: TYPE_STRING }
            field { name: "value" number: 2 type: TYPE_STRING } }
        field { name: "price" number: 1 type: TYPE_DOUBLE }
        field { name: "request_id" number: 2 type: TYPE_STRING }
        field { name: "timestamp" number: 3 type_name: ".google.protobuf.Timestamp" }
        field { name: "query" number: 4 type: TYPE_STRING }
        field { name: "user_id" number: 5 type: TYPE_SINT64 }
        field { name: "age" number: 6 type_name: ".google.protobuf.Int32Value" }
        field { name: "gender" number: 7 type_name: ".Gender" }
        field { name: "interests" number: 8 type: TYPE_STRING label: LABEL_REPEATED }
        field { name: "extras" number: 9 type_name: ".Page.ExtrasEntry" label: LABEL_REPEATED }
        field { name: "place" number: 10 type_name: ".Place" }
        field { name: "ads" number: 300 type_name: ".Ad" label: LABEL_REPEATED } }
    message_type { name: "Place" field { name: "area" number: 1 type: TYPE_FLOAT }
        field { name: "code" number: 2 type: TYPE_STRING } }
    message_type { name: "Ad" field { name: "ad_id" number: 1 type: TYPE_INT64 }
        field { name: "clicked" number: 2 type: TYPE_BOOL }
        field { name: "position" number: 4 type: TYPE_INT32 } }"""


def pages(count):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices('ab {"\\\n\té😀', k=rng.randrange(6)))

    def whole():
        return rng.choice([1, -1, 10**18, 2**63 - 1, -(2**63), rng.getrandbits(40)])

    return [
        {
            "price": rng.random(),
            "request_id": str(uuid.UUID(int=rng.getrandbits(128))),
            "timestamp": START_S * 1000 + rng.randrange(9999),
            "query": rng.choice([None, text()]),
            "user_id": rng.choice([None, whole()]),
            "gender": "F",
            "interests": [text() for _ in range(rng.randrange(3))],
            "extras": rng.choice([{}, {"a": "b", "device": "phone"}]),
            "place": {"area": 1.5, "code": text()},
            "ads": [
                {"ad_id": whole(), "clicked": rng.random() < 0.5} for _ in range(rng.randrange(4))
            ],
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize(("schema", "unused"), [(AVRO, "_one"), (RECURSIVE, "")])
def test_avro_reads_as_json_does_in_a_batch_and_one_by_one(schema, unused, monkeypatch):
    if unused:
        monkeypatch.setattr(AvroRecords, unused, None)
    found, expected = read_avro(schema, pages(300), **PAGE_INPUT), decode(pages(300), **PAGE_INPUT)
    assert (found.events, found.ignored) == (expected.events, expected.ignored)
    assert len(found.events) > 300


@pytest.mark.parametrize("top", [0, 1])
def test_protobuf_reads_as_json_does_and_unset_positions_follow_the_list(top):
    def message(page):
        seconds, ms = divmod(page["timestamp"], 1000)
        return 0, page | {
            "timestamp": {"seconds": seconds, "nanos": ms * 10**6},
            "age": {"value": 0},
        }

    found = read_protobuf(PROTO, map(message, pages(300)), first_position=top, **PAGE_INPUT)
    assert found.events == decode([page | {"age": 0} for page in pages(300)], **PAGE_INPUT).events
    assert len(found.events) > 300


def test_unset_position_beside_set_ones_is_the_top():
    ads = [{"ad_id": 1, "position": 1}, {"ad_id": 2}]
    page = {"request_id": "r", "timestamp": {"seconds": START_S}, "ads": ads}
    assert read_protobuf(PROTO, [(0, page)], first_position=0).column("position") == [2, 1]


def test_damaged_avro_message_never_changes_its_neighbours():
    rng, (before, page, after) = random.Random(0), [each for each in pages(9) if each["ads"]][:3]
    good, payload = read_avro(AVRO, [before, after]).events, avro_payload(AVRO, page)
    rejected = 0
    for _ in range(150):
        at, piece = rng.randrange(len(payload) + 1), rng.randbytes(rng.randrange(3))
        damaged = payload[:at] + piece + payload[at + rng.choice([0, 1, 1, 999]) :]
        outcome = read_avro(AVRO, [before, damaged, after])
        assert [event for event in outcome.events if event in good] == good
        rejected += len(outcome.rejects)
    assert rejected > 50
    assert read_avro(AVRO, [before, payload + b"\0"]).causes == ["undecodable message"]


@pytest.mark.parametrize("index", [b"\x7e", b"\xff" * 4 + b"\x0f", b"\xff" * 10 + b"\x01"])
def test_protobuf_index_of_no_message_is_rejected(index):
    outcome = read(ProtobufRecords, protobuf_classes(PROTO)[0], [b"\2" + index])
    assert outcome.causes == ["undecodable message"]


CLICK = {"impression_id": "i", "timestamp": START_S}
SHOWN = CLICK | {"ad_id": "a", "position": 1}
CLICK_FIELDS = {"impression_id": "string", "timestamp": "long"}
SHOWN_FIELDS = CLICK_FIELDS | {"ad_id": "string", "position": "int"}


def union(shown, click):
    branches = (
        record(shown, **SHOWN_FIELDS),
        record(click, **CLICK_FIELDS),
        record("AddToCart", **CLICK_FIELDS),
    )
    return list(branches), [(shown, SHOWN), (click, CLICK), ("AddToCart", CLICK)]


@pytest.mark.parametrize("topic", [None, Kind.CLICK])
@pytest.mark.parametrize("in_envelope", [False, True])
def test_avro_union_branch_is_read_by_its_name(topic, in_envelope):
    def kinds(names, **input_settings):
        schema, values = union(*names)
        if in_envelope:
            schema, values = record("Activity", event=schema), [{"event": each} for each in values]
            input_settings["fields"] = {name: f"event.{name}" for name in SHOWN}
        outcome = read_avro(schema, values, topic, **input_settings)
        return outcome.column("kind"), outcome.ignored

    right = [Kind.IMPRESSION, Kind.CLICK], 1
    assert kinds(["shop.Impression", "shop.Click"]) == right
    assert kinds(["Shown", "Tap"], types={"impression": "Shown", "click": "Tap"}) == right
    assert Kind.CLICK not in kinds(["Shown", "Tap"])[0]


@pytest.mark.parametrize(("name", "clicks"), [("AdEvent", 1), ("AdClicked", 1), ("AddToCart", 0)])
def test_record_in_the_clicks_topic_is_a_click_unless_its_name_says_otherwise(name, clicks):
    outcome = read_avro(record(name, **CLICK_FIELDS), [CLICK], Kind.CLICK)
    assert (len(outcome.events), outcome.causes) == (clicks, ["no type"] * (1 - clicks))


def test_empty_list_of_ads_changes_no_kind():
    schema = record("Event", **SHOWN_FIELDS, ads={"type": "array", "items": "string"})
    for kind in (Kind.IMPRESSION, Kind.CLICK):
        assert read_avro(schema, [SHOWN | {"ads": []}], kind).column("kind") == [kind]


def test_avro_schema_with_an_invalid_default_is_read():
    schema = record("Event", **SHOWN_FIELDS)
    payload = avro_payload(schema, SHOWN)
    schema["fields"][0]["default"] = None
    assert read_avro(schema, [payload]).events == decode([SHOWN]).events


@pytest.mark.parametrize("precision", [20, 60])
def test_avro_decimal_and_fixed_ids_have_their_one_spelling(precision):
    decimal = {"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": 2}
    fixed = {"type": "fixed", "name": "Id", "size": 16, "logicalType": "uuid"}
    schema, user = (
        record("Event", **SHOWN_FIELDS | {"ad_id": decimal}, user_id=fixed),
        uuid.UUID(int=2**127),
    )
    (event,) = read_avro(
        schema, [SHOWN | {"ad_id": Decimal("7000.00"), "user_id": user.bytes}]
    ).events
    assert (event["ad_id"], event["user_id"]) == ("7000", str(user))


def message_type(name):
    return f"""message_type {{ name: "{name}"
        field {{ name: "impression_id" number: 1 type: TYPE_STRING }}
        field {{ name: "timestamp" number: 2 type: TYPE_INT64 }}
        field {{ name: "ad_id" number: 3 type: TYPE_STRING }}
        field {{ name: "position" number: 4 type: TYPE_INT32 }}
        field {{ name: "clicked" number: 5 type: TYPE_BOOL }} }}"""


def test_unset_proto3_fields_do_not_make_a_click_an_impression():
    for topic, kinds in ((Kind.CLICK, [Kind.CLICK]), (None, [])):
        outcome = read_protobuf(
            message_type("Event"), [(0, CLICK | {"ad_id": "a"})], topic, first_position=0
        )
        assert outcome.column("kind") == kinds


def test_protobuf_message_and_oneof_are_read_by_their_names():
    names = "Impression", "Click", "AddToCart"
    fields = (
        f'field {{ name: "e{at}" number: {at + 1} type_name: ".{name}" oneof_index: 0 }}'
        for at, name in enumerate(names)
    )
    text = "".join(map(message_type, names))
    text += f'message_type {{ name: "Activity" oneof_decl {{ name: "event" }} {" ".join(fields)} }}'
    bare = list(enumerate([SHOWN, CLICK, CLICK]))
    paths = {name: [f"e{at}.{name}" for at in range(3)] for name in SHOWN}
    for messages in (bare, [(3, {f"e{at}": each}) for at, each in bare]):
        outcome = read_protobuf(text, messages, Kind.CLICK, fields=paths)
        assert outcome.column("kind") == [Kind.IMPRESSION, Kind.CLICK]


@pytest.mark.parametrize("logical", ["timestamp-millis", "local-timestamp-millis"])
def test_avro_time_out_of_range_spoils_only_a_record_that_is_dated_by_it(logical):
    time = {"type": "long", "logicalType": logical}
    ads = {"type": "array", "items": record("Ad", ad_id="string", ends=time)}
    page = {
        "request_id": "r",
        "timestamp": START_S * 1000,
        "ads": [{"ad_id": "a", "ends": 2**63 - 1}],
    }
    schema = record("Page", request_id="string", timestamp=time, ads=ads)
    outcome = read_avro(schema, [page, page | {"timestamp": 2**62}], time_zone="Etc/GMT-1")
    assert outcome.column("time_us") == [(START_S - 3600 * logical.startswith("local")) * 10**6]
    assert len(outcome.rejects) == 1


def test_avro_float_reads_alike_beside_a_damaged_message():
    schema = record("Event", **SHOWN_FIELDS, age="float")
    assert read_avro(schema, [SHOWN | {"age": 25.1}, b"\xff"]).column("age") == ["25.1"]
