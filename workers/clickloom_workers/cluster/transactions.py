"""Messages and a group's offsets, committed together or not at all."""

import logging
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.kafka.client import is_denied, open_producer, within
from clickloom_workers.kafka.outgoing import Outgoing

_HOPELESS = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.INVALID_TRANSACTION_TIMEOUT)
_log = logging.getLogger(__name__)


class Transactions:
    def __init__(self, settings: Settings, name: str, *, exclusive: bool = False) -> None:
        """If `exclusive`, connecting fences every other producer with this `name`."""
        self._settings = settings
        self._timeout_s = settings.cluster.timeout.us / 1e6
        self._id = name if exclusive else f"{name}.{uuid.uuid4()}"
        self._producer: Producer | None = None

    def connect(self) -> bool:
        """Get ready to commit. After a failure, this settles the transaction that it left open."""
        if self._producer is None:
            timeout_ms = round(1000 * self._timeout_s)
            required = {"transactional.id": self._id, "transaction.timeout.ms": timeout_ms}
            required["queue.buffering.max.messages"] = 0  # a batch may hold any number of messages
            producer = open_producer(self._settings.kafka, required)
            try:
                within(6, lambda: producer.init_transactions(min(self._timeout_s, 5)))
            except KafkaException as error:
                return self._failed(error)
            self._producer = producer
        return True

    def commit(
        self, messages: Iterable[Outgoing], offsets: list[TopicPartition], proof: Any
    ) -> bool:
        """False if the outcome is unknown: `connect`, then start again from the group's offsets."""
        producer = self._producer
        assert producer is not None

        def transact() -> None:
            producer.begin_transaction()
            for message in messages:
                producer.produce(message.topic, message.value, message.key, headers=message.headers)
            if offsets:
                producer.send_offsets_to_transaction(offsets, proof, self._timeout_s)
            producer.commit_transaction(self._timeout_s)

        try:
            # If the broker dies while it sends the offsets, librdkafka can ignore its timeout.
            within(2 * self._timeout_s + 1, transact)
        except KafkaException as error:
            self._producer = None
            with suppress(KafkaException):  # so that readers need not wait for it to time out
                within(2, lambda: producer.abort_transaction(1))
            return self._failed(error)
        return True

    def _failed(self, error: KafkaException) -> bool:
        cause = error.args[0]
        if is_denied(cause) or cause.code() in _HOPELESS:
            raise ClickloomError(f"Kafka refused a transaction: {cause.str()}") from error
        _log.warning("A transaction will be tried again: %s", cause.str())
        return False
