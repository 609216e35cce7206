"""Avro payloads to JSON."""

import json
from io import BytesIO
from typing import Any

import msgspec
from confluent_kafka.schema_registry import Schema
from fastavro import parse_schema, schemaless_reader

from clickloom_workers.events.avro_kernel import avro_kernel
from clickloom_workers.events.layouts import Layout


class AvroToJson:
    """`imported` has each referenced schema, after those that it refers to."""

    def __init__(self, schema: Schema, imported: dict[str, Schema], layout: Layout) -> None:
        named: dict[str, Any] = {}
        for each in imported.values():
            parse_schema(json.loads(each.schema_str or ""), named)
        self._schema = parse_schema(json.loads(schema.schema_str or ""), named)
        self._kernel = avro_kernel(self._schema, named, layout)

    def usual(self, payloads: list[bytes]) -> list[bytes]:
        return self._kernel(payloads)

    def one(self, payload: bytes) -> bytes:
        stream = BytesIO(payload)
        record = schemaless_reader(stream, self._schema, None)
        if stream.read(1):
            raise ValueError("bytes are left after the record")
        return msgspec.json.encode(record)
