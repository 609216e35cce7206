"""Avro payloads to columns.

Arrow's reader takes a batch at a time, in a tenth of fastavro's time. fastavro reads the schemas
that it cannot, and finds the bad message in a batch that fails.
"""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any

import polars as pl
import polars_avro
from confluent_kafka.schema_registry import Schema
from fastavro import parse_schema, schemaless_reader, schemaless_writer

from clickloom_workers.events.faults import undecodable
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.records import RECORD_TYPE, Parsed, columns_of, parse_each

_BATCH_RECORDS = 8192
# Follows each payload in a batch, to show that the payload ended where its message did.
_END = secrets.token_bytes(16)
_END_FIELD = {"name": "end__", "type": {"type": "fixed", "name": "End__", "size": len(_END)}}


class AvroRecords:
    """`imported` has each referenced schema, after those that it refers to."""

    def __init__(self, schema: Schema, imported: dict[str, Schema], layout: Layout) -> None:
        self._layout, self._named = layout, dict[str, Any]()
        for each in (*imported.values(), schema):
            written = json.loads(each.schema_str or "", object_hook=self._for_reading)
            self._schema: Any = parse_schema(written, self._named)
        self._is_union = isinstance(self._schema, list)

    def prefix(self, payload: bytes) -> bytes:
        """What payloads of one type start with: the index of their branch in a union."""
        return payload[: self._is_union]

    def parse(self, numbers: Sequence[int], payloads: Sequence[bytes]) -> Iterator[Parsed]:
        for start in range(0, len(payloads), _BATCH_RECORDS):
            part = slice(start, start + _BATCH_RECORDS)
            if columns := self._batch_if_sound(payloads[part]):
                yield Parsed(numbers[part], columns, {})
                continue
            kept, rows, faults = parse_each(self._one, undecodable, numbers[part], payloads[part])
            sound = [
                each
                for at, each in zip(numbers[part], payloads[part], strict=True)
                if at not in faults
            ]
            columns = self._batch_if_sound(sound) if faults else None
            yield Parsed(kept, columns or columns_of(rows, self._layout.reads), faults)

    def _batch_if_sound(self, payloads: Sequence[bytes]) -> dict[str, pl.Series] | None:
        with suppress(ValueError, LookupError, pl.exceptions.PolarsError, polars_avro.AvroError):
            return self._batch(payloads) if payloads else None
        return None

    def _batch(self, payloads: Sequence[bytes]) -> dict[str, pl.Series]:
        record, count = self._schema, len(payloads)
        if self._is_union:
            record = record[schemaless_reader(BytesIO(self.prefix(payloads[0])), "int", None)]
            payloads = [payload[1:] for payload in payloads]
        name = self._name(record)
        fields = self._for_arrow(name, ())["fields"]
        schema = json.dumps({"type": "record", "name": "Row__", "fields": [*fields, _END_FIELD]})
        # The reader never returns from a block that has bytes left after its last record. So this
        # container file claims more records than it could hold, and only the first are read.
        write = partial(schemaless_writer, file := BytesIO(b"Obj\x01"))
        file.seek(4)
        write({"type": "map", "values": "string"}, {"avro.schema": schema})
        file.write(_END)
        write("long", 1 << 40)
        write("bytes", _END.join([*payloads, b""]))
        file.write(_END)
        file.seek(0)
        frame = (
            polars_avro.scan_avro(file, batch_size=count).head(count).collect(engine="in-memory")
        )
        if (frame["end__"] == pl.Series([_END])).sum() != count:
            raise ValueError("a payload is longer or shorter than its message")
        kind = self._layout.record_type(self._choices(name))
        return frame.to_dict() | {RECORD_TYPE: pl.repeat(kind, count, dtype=pl.String, eager=True)}

    def _one(self, payload: bytes) -> dict[str, Any]:
        stream = BytesIO(payload)
        record: Any = schemaless_reader(stream, self._schema, None, return_record_name=True)
        if stream.read(1):
            raise ValueError("bytes are left after the record")
        name, record = record if isinstance(record, tuple) else (self._name(self._schema), record)
        choices = self._choices(name) + tuple(
            (value[0], tuple(map(self._name, field["type"])))
            for field in self._named.get(name, {}).get("fields", ())
            if isinstance(value := record[field["name"]], tuple)
        )
        wanted = {key: value for key, value in record.items() if self._layout.reads(key)}
        return wanted | {RECORD_TYPE: self._layout.record_type(choices)}

    def _choices(self, name: str) -> tuple[tuple[str, tuple[str, ...]], ...]:
        return ((name, tuple(map(self._name, self._schema)) if self._is_union else (name,)),)

    def _name(self, schema: Any) -> str:
        return schema if isinstance(schema, str) else schema.get("name", "")

    def _for_arrow(self, schema: Any, within: tuple[str, ...]) -> Any:
        """With its named types written out. Raises ValueError if Polars could not hold it."""
        if isinstance(schema, list):
            if len(schema) != 2 or "null" not in schema:
                raise ValueError("a union")
            return [self._for_arrow(each, within) for each in schema]
        schema = self._named.get(schema, schema) if isinstance(schema, str) else schema
        if isinstance(schema, str):
            return schema
        if schema.get("name") in within or schema.get("precision", 0) > 38:
            raise ValueError("a recursive type, or a wide decimal")
        plain = {key: value for key, value in schema.items() if not key.startswith("__")}
        inner = partial(self._for_arrow, within=(*within, schema.get("name", "")))
        if "fields" in schema:
            plain["fields"] = [
                {"name": f["name"], "type": inner(f["type"])} for f in plain["fields"]
            ]
        return plain | {key: inner(plain[key]) for key in ("items", "values") if key in plain}

    def _for_reading(self, node: dict[str, Any]) -> dict[str, Any]:
        """Defaults are never used, and registries accept invalid ones.

        Most logical types are read as the type beneath, where no value is out of range.
        """
        node.pop("default", None)
        if "logicalType" in node and node["logicalType"] != "decimal":
            node["unused"] = node.pop("logicalType")
        if "name" in node and self._layout.field_of(str(node["name"])) == "timestamp":
            for each in node["type"] if isinstance(node.get("type"), list) else [node.get("type")]:
                if isinstance(each, dict) and each.get("unused", "").startswith(("date", "local")):
                    each["logicalType"] = each["unused"]
        return node
