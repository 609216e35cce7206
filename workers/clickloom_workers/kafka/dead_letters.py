"""Rejected records on Kafka: copied to a topic of their own, and sent back to be read again."""

import logging
import re
from threading import Event

import polars as pl
from confluent_kafka import Message

from clickloom_featurestore.settings.settings import KafkaSettings
from clickloom_workers.kafka.client import open_producer
from clickloom_workers.kafka.outgoing import Outgoing, send_each

_FIRST_PLACE = "clickloom-place"  # a header, so that a replayed record keeps its generated id
PLACE = re.compile(
    r"^topic ([A-Za-z0-9._-]{1,249}) partition [0-9]{1,10} offset [0-9]{1,19} time -?[0-9]{1,19}$"
)
_COPY_BYTES = 900_000
_log = logging.getLogger("kafka")


def header_of(message: Message, name: str) -> bytes | None:
    try:
        value = dict(headers).get(name) if (headers := message.headers()) else None
    except SystemError, UnicodeDecodeError:  # a header's name is not UTF-8
        message.set_headers([])  # the client keeps a half-built list, which crashes its next reader
        return None
    return value if isinstance(value, bytes) else None


def place_of(message: Message) -> str:
    """Where the message was first read. A replay's header is trusted only within the same topic."""
    found = PLACE.fullmatch((header_of(message, _FIRST_PLACE) or b"").decode(errors="replace"))
    if found and found[1] == message.topic():
        return found[0]
    # With the time, a recreated topic's message differs from the old one at the same offset.
    where = f"topic {message.topic()} partition {message.partition()} offset {message.offset()}"
    return f"{where} time {message.timestamp()[1]}"


class DeadLetterTopic:
    """Copies rejects to the topic, if one is set. The log has them too, so a refusal only warns."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._topic = settings.dead_letter_topic
        self._producer = open_producer(settings, {"message.timeout.ms": 0}) if self._topic else None

    def send(self, rejects: pl.DataFrame, stop: Event) -> None:
        """Call it before the commit. After a crash, copies may then repeat but are not missing."""
        if self._producer is None:
            return
        rows = rejects.to_dicts()
        refusals = send_each(self._producer, list(map(self._copy, rows)), stop)
        if refusals:
            first, error = next(iter(refusals.items()))
            _log.warning(
                "Topic %s refused %d dead letters, the first from %s: %s. "
                "`clickloom dead-letters` has them.",
                *(self._topic, len(refusals), rows[first]["place"], error.str()),
            )

    def _copy(self, row: dict[str, bytes]) -> Outgoing:
        headers = {f"clickloom-{name}": row[name] for name in ("place", "cause", "detail")}
        key = (row["key"] or row["place"])[:_COPY_BYTES]  # a compacted topic needs one
        return Outgoing(self._topic, row["record"][: _COPY_BYTES - len(key)], key, headers)


def replay_message(place: str, record: bytes, key: bytes | None) -> Outgoing:
    """A dead letter, addressed to the topic that it came from. `place` must match `PLACE`."""
    return Outgoing(place.split()[1], record, key, {_FIRST_PLACE: place})
