"""Rejected records on Kafka: copied to a topic of their own, and sent back to be read again."""

import re
from collections.abc import Iterator

import polars as pl
from confluent_kafka import Message

from clickloom_featurestore.settings import KafkaSettings
from clickloom_workers.kafka.outgoing import Outgoing

_FIRST_PLACE = "clickloom-place"  # a replayed record keeps it, and so any identity made from it
_PLACE = re.compile(r"topic (\S+) partition \d+ offset \d+ time -?\d+")
_VALUE_BYTES = 900_000


def place_of(message: Message) -> str:
    first = dict(message.headers() or ()).get(_FIRST_PLACE)
    if isinstance(first, bytes):
        return first.decode(errors="replace")
    # The time tells it from the message at this offset before the topic was recreated.
    where = f"topic {message.topic()} partition {message.partition()} offset {message.offset()}"
    return f"{where} time {message.timestamp()[1]}"


def dead_letter_messages(settings: KafkaSettings, rejects: pl.DataFrame) -> Iterator[Outgoing]:
    """Each record as it came, with its place and cause in headers. None if no topic is set."""
    for row in rejects.iter_rows(named=True) if settings.dead_letter_topic else ():
        headers = {f"clickloom-{name}": row[name] for name in ("place", "cause", "detail")}
        yield Outgoing(settings.dead_letter_topic, row["record"][:_VALUE_BYTES], headers=headers)


def replay_messages(rejects: pl.DataFrame) -> Iterator[Outgoing]:
    """Those that came from Kafka, each addressed to its own topic."""
    for place, record in rejects.select("place", "record").iter_rows():
        if found := _PLACE.fullmatch(place):
            yield Outgoing(found[1], record, headers={_FIRST_PLACE: place})
