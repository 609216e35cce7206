"""A batch on the events topic, in messages that fit Kafka's default limit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import polars as pl

from clickloom_workers.events.batch import Batch, slices
from clickloom_workers.kafka.source import Position

_MESSAGE_BYTES = 900_000
_MESSAGE_ROWS = 4096
_UNPACKED_BYTES = 8 << 20  # repeated text compresses to almost nothing
_KEY_BYTES = 300_000
_RECORD_BYTES = 500_000  # of a rejected record; its place says where the whole of it is


class Envelope(msgspec.Struct):
    """Tables are Arrow IPC streams, or empty. Only a batch's last message has the other fields."""

    events: bytes = b""
    rejects: bytes = b""
    ignored: int = 0
    previews: int = 0
    watermark_us: int = 0
    position: dict[str, Any] = {}  # the sender's, in the input topics
    since: dict[str, Any] = {}  # where the previous batch ended; omits partitions read anew


class Unpacked(NamedTuple):
    batch: Batch
    since: Position
    position: Position


def _streams(rows: pl.DataFrame) -> Iterator[bytes]:
    for part in (
        p for some in rows.iter_slices(_MESSAGE_ROWS) for p in slices(some, _UNPACKED_BYTES)
    ):
        stream = part.write_ipc_stream(
            None, compression="lz4", compat_level=pl.CompatLevel.oldest()
        ).getvalue()
        if len(stream) <= _MESSAGE_BYTES or len(part) == 1:
            yield stream
        else:
            yield from _streams(part[: len(part) // 2])
            yield from _streams(part[len(part) // 2 :])


def pack(batch: Batch, since: Position, position: Position) -> list[bytes]:
    rejects = batch.rejects
    if len(rejects):
        rejects = rejects.with_columns(
            pl.col("record").bin.head(_RECORD_BYTES), pl.col("key").bin.head(_KEY_BYTES)
        )
    envelopes = [Envelope(rejects=stream) for stream in _streams(rejects)]
    envelopes += [Envelope(events=stream) for stream in _streams(batch.events)]
    last = msgspec.structs.replace(
        envelopes.pop() if envelopes else Envelope(),
        ignored=batch.ignored,
        previews=batch.previews,
        watermark_us=batch.watermark_us,
        position=position.stored(),
        since=since.stored(),
    )
    return [msgspec.msgpack.encode(envelope) for envelope in (*envelopes, last)]


def unpack(message: bytes, nothing: Batch) -> Unpacked:
    envelope = msgspec.msgpack.decode(message, type=Envelope)
    rejects = nothing.rejects
    if envelope.rejects:  # 0.2.0 sent no keys
        rejects = pl.concat([rejects, pl.read_ipc_stream(envelope.rejects)], how="diagonal")
    batch = replace(
        nothing,
        events=pl.read_ipc_stream(envelope.events) if envelope.events else nothing.events,
        rejects=rejects,
        ignored=envelope.ignored,
        previews=envelope.previews,
        watermark_us=envelope.watermark_us,
    )
    return Unpacked(batch, Position.of(envelope.since), Position.of(envelope.position))
