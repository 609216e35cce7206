"""Avro payloads to JSON."""

import json
from collections.abc import Callable
from io import BytesIO
from typing import Any

import msgspec
from confluent_kafka.schema_registry import Schema
from fastavro import parse_schema, schemaless_reader


def avro_to_json(schema: Schema, imported: dict[str, Schema]) -> Callable[[bytes], bytes]:
    """`imported` has each referenced schema, after those that it refers to."""
    named: dict[str, Any] = {}
    for each in imported.values():
        parse_schema(json.loads(each.schema_str or ""), named)
    parsed = parse_schema(json.loads(schema.schema_str or ""), named)
    encode = msgspec.json.Encoder().encode

    def to_json(payload: bytes) -> bytes:
        stream = BytesIO(payload)
        record = schemaless_reader(stream, parsed, None)
        if stream.read(1):
            raise ValueError("bytes are left after the record")
        return encode(record)

    return to_json
