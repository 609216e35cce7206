"""The simulator's log, bent into shapes and formats that the pipeline was not tuned on."""

import gzip
import json
from base64 import b64encode
from collections.abc import Callable
from functools import cache
from io import BytesIO
from pathlib import Path
from zlib import crc32

import fastavro
import numpy as np
import polars as pl
from google.protobuf import descriptor_pb2, message_factory

from benchmarks.inputs import cached, write_chunk
from clickloom_featurestore.settings.families import AD_FIELDS, ATTRIBUTES, text_fields
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.traffic import Chunk, clicks_of

_SEED = 8
_TEXTS = ("query", "title", "description")
_KEYS = ("query", "user_id", "ad_id", *AD_FIELDS[2:])
_PAGE_ADS = 50
_NUMBERS = ("position", "age")
_FIELDS = ("type", "timestamp", "position", *text_fields(ATTRIBUTES))


@cache
def simulated(impressions: int) -> pl.DataFrame:
    return pl.concat(chunk.impressions for chunk in Market(impressions, _SEED).chunks())


def _long(rows: pl.DataFrame) -> pl.DataFrame:
    """About 30 words a query, 55 a title and 220 a description."""
    return rows.with_columns(
        pl.concat_str(
            name,
            *(pl.col(name).gather(pl.col(name).hash(seed) % len(rows)) for seed in range(more)),
            separator=" ",
        )
        for name, more in zip(_TEXTS, (8, 7, 24), strict=True)
    )


def _cjk(rows: pl.DataFrame) -> pl.DataFrame:
    """Each word becomes two Han characters or three kana, with no spaces between."""

    @cache
    def word(text: str) -> str:
        code = crc32(text.lower().encode())
        first, kinds, length = (0x4E00, 3000, 2) if code % 4 else (0x30A1, 85, 3)
        return "".join(chr(first + code // 4 // kinds**at % kinds) for at in range(length))

    def translated(column: pl.Series) -> pl.Series:
        texts = {text: "".join(map(word, text.split())) for text in column.drop_nulls().unique()}
        return column.replace(texts)

    return rows.with_columns(translated(rows[name]) for name in _TEXTS)


def _pages(rows: pl.DataFrame) -> pl.DataFrame:
    number = np.arange(len(rows))
    slot = number % _PAGE_ADS
    ads = rows.select("ad_id", *AD_FIELDS).unique("ad_id", maintain_order=True)
    return rows[number - slot].with_columns(
        *ads[((number - slot) * 7919 + slot) % len(ads)],
        position=pl.Series(slot + 1),
        request_id=rows["impression_id"][number - slot],
        click_timestamp=pl.col("timestamp") + (rows["click_timestamp"] - rows["timestamp"]),
    )


def _unique(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(
        pl.format("{} {}", name, "impression_id").alias(name) for name in _KEYS
    )


def _hot(rows: pl.DataFrame) -> pl.DataFrame:
    one = pl.col(*_KEYS, "title", "description", *ATTRIBUTES).drop_nulls().first()
    return rows.with_columns(one, request_id="impression_id")


def _json(rows: pl.DataFrame, path: Path, layout: str = "impressions") -> None:
    write_chunk(Chunk(rows, clicks_of(rows)), path, layout)


def _labelled(rows: pl.DataFrame) -> pl.DataFrame:
    clicked = pl.col("click_timestamp").is_not_null()
    return rows.with_columns(clicked=clicked).drop("click_timestamp", "true_probability")


def _gzip(rows: pl.DataFrame, path: Path) -> None:
    _json(rows, path)
    path.write_bytes(gzip.compress(path.read_bytes(), 1))


def _unsorted(rows: pl.DataFrame, path: Path) -> None:
    _json(rows, path)
    lines = path.read_bytes().splitlines(keepends=True)
    np.random.default_rng(_SEED).shuffle(lines)
    path.write_bytes(b"".join(lines))


# What each is called in the docs, and how it is written. `ingest` tells a format by its content.
SHAPES: dict[str, tuple[str, Callable[[pl.DataFrame, Path], object]]] = {
    "json": ("JSON Lines", _json),
    "long": ("long text", lambda rows, path: _json(_long(rows), path)),
    "cjk": ("CJK text", lambda rows, path: _json(_cjk(rows), path)),
    "pages": ("50 ads a page", lambda rows, path: _json(_pages(rows), path, "requests")),
    "unique": ("no repeated keys", lambda rows, path: _json(_unique(rows), path)),
    "hot": ("one hot key", lambda rows, path: _json(_hot(rows), path)),
    "unsorted": ("shuffled lines", _unsorted),
    "gzip": ("gzip", _gzip),
    "csv": ("CSV", lambda rows, path: _labelled(rows).write_csv(path)),
    "parquet": ("Parquet", lambda rows, path: _labelled(rows).write_parquet(path)),
}


def shaped(shape: str, impressions: int) -> Path:
    def make(folder: Path) -> None:
        SHAPES[shape][1](simulated(impressions), folder / "events")

    return cached(f"shape-{shape}-{impressions}", make) / "events"


def avro() -> tuple[str, Callable[[dict], bytes]]:
    """A schema as the registry gives it, and what encodes an event after its header."""
    columns = [
        {"name": name, "type": ["null", "int" if name in _NUMBERS else "string"], "default": None}
        for name in _FIELDS
    ]
    schema = {"type": "record", "name": "Event", "fields": columns}
    parsed = fastavro.parse_schema(schema)

    def encode(event: dict) -> bytes:
        fastavro.schemaless_writer(out := BytesIO(), parsed, event)
        return out.getvalue()

    return json.dumps(schema), encode


def protobuf() -> tuple[str, Callable[[dict], bytes]]:
    file = descriptor_pb2.FileDescriptorProto(name="event.proto", syntax="proto3")
    message, kinds = file.message_type.add(name="Event"), descriptor_pb2.FieldDescriptorProto
    for number, name in enumerate(_FIELDS, 1):
        kind = kinds.TYPE_INT32 if name in _NUMBERS else kinds.TYPE_STRING
        message.field.add(name=name, number=number, type=kind, label=kinds.LABEL_OPTIONAL)
    event_class = message_factory.GetMessages([file])["Event"]
    schema = b64encode(file.SerializeToString()).decode()
    return schema, lambda event: b"\0" + event_class(**event).SerializeToString()
