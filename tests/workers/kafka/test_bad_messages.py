"""No message stops a worker."""

import json
import random
import socket
import struct

from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy

from tests.workers.kafka.streams import shown


def noise(size):
    return random.Random(size).randbytes(size)


class _NotUtf8(str):
    def encode(self, *_):
        return b"\xff\xfe"


def send_with_bad_header(stream, values):
    """As a Produce request of version 3, since clients send only valid names."""
    batch = _DefaultRecordBatchBuilderPy(2, 0, 0, -1, -1, -1, 1 << 20)
    for offset, value in enumerate(values):
        batch.append(offset, None, None, value, [(_NotUtf8("name"), b"value")])
    records, topic = bytes(batch.build()), stream.topic.encode()
    request = struct.pack(">hhihhhiih", 0, 3, 1, -1, -1, 1, 30_000, 1, len(topic)) + topic
    request += struct.pack(">iii", 1, 0, len(records)) + records
    host, port = stream.broker.bootstrap_servers.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        connection.recv(1)


def test_header_name_that_is_not_utf8(stream):
    unnamed = json.dumps(shown(0, impression_id=None, clicked=0)).encode()  # named by its place
    send_with_bad_header(stream, [b"{", b"\0framed", unnamed])
    stream.read_until(
        lambda event_counts: (event_counts.impressions, event_counts.rejected) == (1, 2)
    )


def test_huge_headers_and_keys(stream):
    unnamed = shown(0, impression_id=None, clicked=0)
    stream.send([b"{", unnamed], headers={"clickloom-place": noise(450_000).hex()})
    stream.send([b"{"], key=noise(1_000_000))
    stream.send([noise(500_000)], key=noise(500_001))
    stream.set({"kafka.dead_letter_topic": (letters := stream.broker.create_topic(1))})
    stream.read_until(
        lambda event_counts: (event_counts.impressions, event_counts.rejected) == (1, 3)
    )
    assert len(stream.messages(3, letters)) == 3


def test_letter_that_its_topic_refuses_stays_in_the_log_and_the_others_are_copied(stream):
    letters = stream.broker.create_topic(1, max_message_bytes=2000, cleanup_policy="compact")
    stream.set({"kafka.dead_letter_topic": letters})
    stream.send([b"first", noise(5000), b"last", shown(1)])
    stream.read_until(
        lambda event_counts: (event_counts.impressions, event_counts.rejected) == (1, 3)
    )
    assert [each.value() for each in stream.messages(2, letters)] == [b"first", b"last"]


def test_event_too_large_for_one_message_of_the_cluster_is_rejected(stream):
    fields = {f"trait{number}": noise(16_000 + number).hex() for number in range(30)}
    stream.set({"attributes": list(fields)})
    stream.send([shown(1, **fields), shown(2)])
    stream.read_until(
        lambda event_counts: (event_counts.impressions, event_counts.rejected) == (1, 1)
    )
