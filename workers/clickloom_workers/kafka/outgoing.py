"""Messages to send, and sending them outside a transaction."""

import time
from collections.abc import Sequence
from functools import partial
from threading import Event
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer

from clickloom_models.errors import ClickloomError

# Errors that one bad message causes, and with which a broker refuses its whole batch.
UNFIT = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE, KafkaError.INVALID_RECORD)
_FLUSH_S = 60
_AT_ONCE = 10_000


class Outgoing(NamedTuple):
    topic: str
    value: bytes | None
    key: bytes | None = None
    headers: Any = None


def deliver(producer: Producer, messages: Sequence[Outgoing], stop: Event | None = None) -> None:
    """Raises if any is refused, after the others have been sent."""
    for at, error in send_each(producer, messages, stop).items():
        raise _not_taken(messages[at], error.str())


def _not_taken(message: Outgoing, cause: str) -> ClickloomError:
    return ClickloomError(f"Kafka did not take a message for topic {message.topic}: {cause}.")


def send_each(
    producer: Producer, messages: Sequence[Outgoing], stop: Event | None = None
) -> dict[int, KafkaError]:
    """Returns why each refused message was refused, by its index.

    Waits for Kafka until `stop` is set, or for a minute without one, and then raises.
    """
    refusals: dict[int, KafkaError] = {}
    indices = list(range(len(messages)))
    waiting = [indices[at : at + _AT_ONCE] for at in reversed(indices[::_AT_ONCE])]
    while waiting:
        group = waiting.pop()
        found = _send(producer, {at: messages[at] for at in group}, stop)
        unfit = sorted(at for at, error in found.items() if error.code() in UNFIT)
        if unfit and len(group) > 1:  # halve them, until the ones at fault are alone
            waiting += filter(None, (unfit[len(unfit) // 2 :], unfit[: len(unfit) // 2]))
            found = {at: error for at, error in found.items() if error.code() not in UNFIT}
        refusals |= found
    return refusals


def _send(
    producer: Producer, messages: dict[int, Outgoing], stop: Event | None
) -> dict[int, KafkaError]:
    outcomes: dict[int, KafkaError | None] = {}

    def record(at: int, error: KafkaError | None, _: object = None) -> None:
        outcomes[at] = error

    for at, (topic, value, key, headers) in messages.items():
        try:
            producer.produce(topic, value, key, headers=headers, on_delivery=partial(record, at))
        except KafkaException as error:
            record(at, error.args[0])
    deadline_s = time.monotonic() + _FLUSH_S
    while producer.flush(0.2) and not (stop.is_set() if stop else time.monotonic() > deadline_s):
        pass
    for at in messages.keys() - outcomes.keys():
        raise _not_taken(messages[at], "no answer")
    return {at: error for at, error in outcomes.items() if error}
