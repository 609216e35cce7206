"""Rejected records on Kafka: copied to a topic of their own, and sent back to be read again."""

import re
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from threading import Event
from typing import Any

import polars as pl
from confluent_kafka import KafkaError, Message, Producer

from clickloom_featurestore.settings import KafkaSettings
from clickloom_models.errors import ClickloomError

_FIRST_PLACE = "clickloom-place"  # a replayed record keeps it, and so any identity made from it
_PLACE = re.compile(r"topic (\S+) partition \d+ offset \d+ time -?\d+")
_VALUE_BYTES = 900_000
_FLUSH_S = 60

Letter = tuple[str, bytes, None, dict[str, Any]]  # topic, value, key, headers


def place_of(message: Message) -> str:
    first = dict(message.headers() or ()).get(_FIRST_PLACE)
    if isinstance(first, bytes):
        return first.decode(errors="replace")
    # The time tells it from the message at this offset before the topic was recreated.
    where = f"topic {message.topic()} partition {message.partition()} offset {message.offset()}"
    return f"{where} time {message.timestamp()[1]}"


def dead_letter_messages(settings: KafkaSettings, rejects: pl.DataFrame) -> Iterator[Letter]:
    """Each record as it came, with its place and cause in headers. None if no topic is set."""
    for row in rejects.iter_rows(named=True) if settings.dead_letter_topic else ():
        headers = {f"clickloom-{name}": row[name] for name in ("place", "cause", "detail")}
        yield settings.dead_letter_topic, row["record"][:_VALUE_BYTES], None, headers


def replay_messages(rejects: pl.DataFrame) -> Iterator[Letter]:
    """Those that came from Kafka, each addressed to its own topic."""
    for place, record in rejects.select("place", "record").iter_rows():
        if found := _PLACE.fullmatch(place):
            yield found[1], record, None, {_FIRST_PLACE: place}


def deliver(producer: Producer, letters: Iterable[Letter], stop: Event | None = None) -> int:
    """Send and count them. Waits for Kafka until `stop` is set, or for a minute without one."""
    outcomes: list[KafkaError | None] = []
    sent, unsent = 0, iter(letters)
    while some := list(islice(unsent, 10_000)):
        for topic, value, key, headers in some:
            producer.produce(
                topic, value, key, headers=headers, on_delivery=lambda e, _: outcomes.append(e)
            )
        sent, deadline_s = sent + len(some), time.monotonic() + _FLUSH_S
        while producer.flush(0.2) and not (
            stop.is_set() if stop else time.monotonic() > deadline_s
        ):
            pass
        if len(outcomes) < sent or any(outcomes):
            cause = next((failure.str() for failure in outcomes if failure), "no answer")
            raise ClickloomError(f"Kafka did not take a message for topic {topic}: {cause}.")
    return sent
