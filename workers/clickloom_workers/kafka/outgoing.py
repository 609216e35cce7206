"""Messages to send, and sending them outside a transaction."""

import time
from collections.abc import Iterable
from itertools import islice
from threading import Event
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer

from clickloom_models.errors import ClickloomError

_FLUSH_S = 60


class Outgoing(NamedTuple):
    topic: str
    value: bytes | None
    key: bytes | None = None
    headers: Any = None


def deliver(producer: Producer, messages: Iterable[Outgoing], stop: Event | None = None) -> int:
    """Send and count them. Waits for Kafka until `stop` is set, or for a minute without one."""
    outcomes: list[KafkaError | None] = []
    sent, unsent = 0, iter(messages)
    while some := list(islice(unsent, 10_000)):
        for topic, value, key, headers in some:
            try:
                producer.produce(
                    topic, value, key, headers=headers, on_delivery=lambda e, _: outcomes.append(e)
                )
            except KafkaException as error:  # as for one that is too large; the others still go
                outcomes.append(error.args[0])
        sent, deadline_s = sent + len(some), time.monotonic() + _FLUSH_S
        while producer.flush(0.2) and not (
            stop.is_set() if stop else time.monotonic() > deadline_s
        ):
            pass
        if len(outcomes) < sent or any(outcomes):
            cause = next((failure.str() for failure in outcomes if failure), "no answer")
            raise ClickloomError(f"Kafka did not take a message for topic {topic}: {cause}.")
    return sent
