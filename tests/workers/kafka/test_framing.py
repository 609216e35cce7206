import json
import logging
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from io import BytesIO
from threading import Event

import fastavro
import pytest
from google.protobuf import descriptor_pool, message_factory, text_format, timestamp_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import DEAD_LETTERS
from clickloom_featurestore.settings.loading import make_settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.messages import MessageDecoder
from clickloom_workers.jobs.worker import run_worker
from clickloom_workers.kafka.client import open_producer
from clickloom_workers.kafka.framing import Unframer
from tests.conftest import wait_until
from tests.infra.topics import kafka_settings, produce_lines, read_topic
from tests.workers.kafka.registry import StandIn

BIG = (1 << 63) - 25
MOMENT = datetime(2026, 3, 1, 10, 0, 0, 123456, UTC)
ITEM = {"type": "record", "name": "Item", "fields": [{"name": "sku", "type": "long"}]}
SHOWN = {
    "type": "record",
    "name": "Shown",
    "fields": [
        {"name": "impression_id", "type": "long"},
        {"name": "timestamp", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {"name": "position", "type": "int"},
        {"name": "user_id", "type": ["null", "long", "string"]},
        {"name": "item", "type": ["null", "Item"]},
    ],
}
ITEM_PROTO = """name: "item.proto" syntax: "proto3"
    message_type { name: "Item" field { name: "sku" number: 1 type: TYPE_INT64 } }"""
SHOWN_PROTO = """name: "shown.proto" syntax: "proto3" package: "ads"
    dependency: ["item.proto", "google/protobuf/timestamp.proto"]
    enum_type { name: "Type" value { name: "IMPRESSION" number: 0 } }
    message_type { name: "Other" }
    message_type { name: "Log" nested_type { name: "Shown"
        field { name: "impression_id" number: 1 type: TYPE_INT64 }
        field { name: "timestamp" number: 2 type_name: ".google.protobuf.Timestamp" }
        field { name: "position" number: 3 type: TYPE_INT32 }
        field { name: "user_id" number: 4 type: TYPE_INT64 }
        field { name: "item" number: 5 type_name: ".Item" }
        field { name: "type" number: 6 type_name: ".ads.Type" }
        field { name: "tags" number: 7 type: TYPE_STRING label: LABEL_REPEATED } } }"""


def shown(number, **changes):
    fields = {"timestamp": MOMENT, "position": 1, "user_id": None, "item": {"sku": BIG}}
    return {"impression_id": number} | fields | changes


def as_json(record):
    return json.dumps(record, default=str).encode()


def json_writer(registry):
    header = registry.register("JSON", "{}")
    return lambda record: header + as_json(record)


def avro_writer(registry):
    item, named = registry.register("AVRO", json.dumps(ITEM)), {}
    header = registry.register("AVRO", json.dumps(SHOWN), Item=item)
    fastavro.parse_schema(ITEM, named)
    schema = fastavro.parse_schema(SHOWN, named)

    def write(record):
        fastavro.schemaless_writer(stream := BytesIO(), schema, record)
        return header + stream.getvalue()

    return write


def protobuf_writer(registry):
    pool, texts = descriptor_pool.DescriptorPool(), []
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for text in (ITEM_PROTO, SHOWN_PROTO):
        pool.Add(file := text_format.Parse(text, FileDescriptorProto()))
        texts.append(b64encode(file.SerializeToString()).decode())
    imports = {"item.proto": registry.register("PROTOBUF", texts[0])}
    header = registry.register("PROTOBUF", texts[1], **imports) + bytes([4, 2, 0])
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName("ads.Log.Shown"))
    return lambda record: header + kind(**record, tags=["a"]).SerializeToString()


each_format = pytest.mark.parametrize("writer", [avro_writer, protobuf_writer, json_writer])


@pytest.fixture
def registry():
    with StandIn() as server:
        yield server
        server.shutdown()


def decode(url, values, **input):
    kafka = {"schema_registry": {"url": url}} if url else {}
    settings = make_settings({"kafka": kafka, "input": {"fields": {"ad_id": "item.sku"}} | input})
    decoder = MessageDecoder(settings, None, Unframer(settings, None).parse)
    return decoder.decode(values, str, None)


@each_format
@pytest.mark.parametrize("top", [0, 1])
def test_framed_messages_give_the_events_of_plain_json(registry, writer, top):
    records = [shown(BIG, position=top), shown(2, user_id=BIG - 1, position=3)]
    events = decode(registry.url, list(map(writer(registry), records)), first_position=top).events
    assert events.equals(decode("", list(map(as_json, records)), first_position=top).events)
    assert events.select("ad_id", "user_id", "position", "time_us").rows() == [
        (str(BIG), None, 1, 1772359200123456),
        (str(BIG), str(BIG - 1), 4 - top, 1772359200123456),
    ]


@each_format
def test_bad_messages_are_rejected_with_their_own_bytes(registry, writer):
    write = writer(registry)
    bad = [write(shown(1))[:-2], (99).to_bytes(5) + b"x", b"\0\0", write(shown(2, item=None))]
    decoded = decode(registry.url, [*bad, write(shown(3)), as_json(shown(4)), None])
    assert decoded.events["record"].to_list() == [4, 5]
    assert decoded.rejects["record"].to_list() == bad
    assert list(decoded.rejects["cause"][1:]) == [
        "unknown schema",
        "undecodable message",
        "no ad_id",
    ]


def test_framed_message_without_a_registry_names_the_setting(registry):
    rejects = decode("", [avro_writer(registry)(shown(1))]).rejects
    assert "kafka.schema_registry.url" in rejects["detail"].item()


def test_missing_extra_makes_a_dead_letter_that_names_its_install_command(registry, monkeypatch):
    message = avro_writer(registry)(shown(1))
    monkeypatch.delitem(sys.modules, "clickloom_workers.events.avro", raising=False)
    monkeypatch.setitem(sys.modules, "fastavro", None)
    assert "pip install 'clickloom[avro]'" in decode(registry.url, [message]).rejects["detail"][0]


def test_refused_login_stops_and_shows_no_password(registry, caplog):
    caplog.set_level(logging.DEBUG)
    registry.status = 401
    with pytest.raises(ClickloomError, match="Unauthorized") as refusal:
        decode(registry.url.replace("//", "//reader:s3%40cret@"), [json_writer(registry)(shown(1))])
    assert registry.logins == ["Basic " + b64encode(b"reader:s3@cret").decode()]
    assert registry.url in caplog.text and "cret" not in caplog.text + str(refusal.value)


def test_worker_waits_out_a_registry_outage(broker, registry, make_project):
    topic, letters, write = broker.create_topic(2), broker.create_topic(1), avro_writer(registry)
    broken, stop = write(shown(0))[:-1], Event()
    produce_lines(broker, [(topic, broken), *((topic, write(shown(n))) for n in range(50))])
    own = {"kafka.schema_registry.url": registry.url, "kafka.dead_letter_topic": letters}
    own["input.fields.ad_id"] = "item.sku"
    project = make_project(kafka_settings(broker, topic, topic) | own)
    with ThreadPoolExecutor(1) as thread:
        registry.status = 0  # hangs up
        running = thread.submit(run_worker, project, stop, until_caught_up=True)
        try:
            for status in (503, 404, 200):
                registry.logins.clear()
                wait_until(lambda: len(registry.logins) > 1 or running.done())
                assert not running.done(), running.result()
                registry.status = status
            added = running.result(90)
        finally:
            stop.set()
    assert (added.impressions, added.rejected, added.duplicates) == (50, 1, 0)
    assert read_topic(broker, letters) == [broken]


def test_cluster_reads_protobuf_once_the_registry_is_back(broker, registry, make_project, start):
    topic, write, registry.status = broker.create_topic(2), protobuf_writer(registry), 503
    produce_lines(broker, [(topic, write(shown(n))) for n in range(1, 51)])
    own = {"kafka.schema_registry.url": registry.url, "cluster.name": topic}
    own["input.fields.ad_id"] = "item.sku"
    project = make_project(kafka_settings(broker, topic, topic) | own)
    start(project.folder, "worker", "--cluster", "--role", "join", "--role", "store")
    wait_until(lambda: len(registry.logins) > 1)
    registry.status = 200
    wait_until(lambda: project.manifest().event_counts.impressions == 50)
    assert project.manifest().event_counts.rejected == 0


@each_format
def test_schema_id_in_a_header_is_read_and_stays_with_a_dead_letter(
    broker, registry, make_project, writer, caplog
):
    topic, write = broker.create_topic(1), writer(registry)
    own = {"kafka.schema_registry.url": registry.url, "input.fields.ad_id": "item.sku"}
    project = make_project(kafka_settings(broker, topic, topic) | own | {"input.fields.geo": topic})
    producer, sent = open_producer(project.settings.kafka), []
    for framed in (write(shown(1)), write(shown(2, item=None))):
        end = 8 if writer is protobuf_writer else 5  # the header has the message's indexes too
        header = b"\1" + bytes(12) + framed[1:end]
        producer.produce(topic, framed[end:], headers={"__value_schema_id": header})
        sent.append(header + framed[end:])
    producer.flush()
    added = run_worker(project, Event(), until_caught_up=True)
    assert (added.impressions, added.rejected) == (1, 1)
    with open_log(project.log) as log:
        assert log.scan(DEAD_LETTERS).collect()["record"].to_list() == sent[1:]
    assert f'input.fields.geo = "{topic}" matches nothing' in caplog.text
