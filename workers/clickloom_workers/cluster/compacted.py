"""A compacted topic that every replica reads, and that one at a time writes."""

import logging
import time
from collections.abc import Iterable
from threading import Event
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from clickloom_featurestore.settings.settings import Settings
from clickloom_workers.cluster.transactions import Transactions
from clickloom_workers.kafka.client import close_soon, open_consumer, raise_if_final
from clickloom_workers.kafka.offsets import UNCOMMITTED, edge_offsets
from clickloom_workers.kafka.outgoing import Outgoing

_POLL_S = 0.25
_CLAIM_S = 30.0
_log = logging.getLogger(__name__)


class CompactedTopic:
    """Writers share one transactional id. So a write succeeds only if nobody has claimed the topic
    since its writer did, and the writer has read all that went before.
    """

    def __init__(self, settings: Settings, name: str, stop: Event) -> None:
        self._settings, self._name, self._stop = settings, name, stop
        self._claim: Transactions | None = None
        self._changes: dict[bytes, bytes | None] = {}
        self._end: int | None = None  # the topic's end, while the consumer stands there
        self._consumer = self._from_start()

    def read(self) -> dict[bytes, bytes | None] | None:
        """Each changed key's newest value, oldest change first. None until the end is reached."""
        self._fetch()
        if self._end is None:
            return None
        changes, self._changes = self._changes, {}
        return changes

    def pause(self) -> None:
        """Fetch nothing until rewound."""
        self._consumer.unassign()

    def rewind(self) -> None:
        self._consumer.close()
        self._consumer, self._changes, self._end = self._from_start(), {}, None

    def claim(self) -> dict[bytes, bytes | None] | None:
        """Fence the other writers, and read all that they wrote. None if that failed."""
        self._claim, claim = None, Transactions(self._settings, self._name, exclusive=True)
        if not claim.connect():
            return None
        asker = open_consumer(self._settings.kafka, f"{self._name}.readers", UNCOMMITTED)
        try:
            (end,) = edge_offsets(asker, [(self._name, 0)], OFFSET_END, 2).values()
        except KafkaException as error:
            _log.warning("Waiting for topic %s: %s", self._name, error.args[0].str())
            return None
        finally:
            close_soon(asker)
        deadline_s = time.monotonic() + _CLAIM_S
        while self._end is None or self._end < end:
            if self._stop.is_set() or time.monotonic() > deadline_s:
                return None
            self._fetch()
        self._claim, changes, self._changes = claim, self._changes, {}
        return changes

    def write(self, pairs: Iterable[tuple[bytes, bytes | None]], proof: Any = None) -> bool:
        """All or none. After False, the outcome is unknown, and the claim is lost.

        With a `Membership.proof`, the write also fails if that group has rebalanced since.
        """
        messages = (Outgoing(self._name, value, key) for key, value in pairs)
        offsets = [] if proof is None else [TopicPartition(self._name, 0, 0)]
        if self._claim and not self._claim.commit(messages, offsets, proof):
            self._claim = None
        return self._claim is not None

    def close(self) -> None:
        self._consumer.close()

    def _from_start(self) -> Consumer:
        required = {"auto.offset.reset": "earliest", "fetch.wait.max.ms": round(1000 * _POLL_S)}
        consumer = open_consumer(self._settings.kafka, f"{self._name}.readers", required)
        consumer.assign([TopicPartition(self._name, 0, OFFSET_BEGINNING)])
        return consumer

    def _fetch(self) -> None:
        while not self._stop.is_set() and (message := self._consumer.poll(_POLL_S)) is not None:
            if (error := message.error()) is None:
                key, self._end = message.key() or b"", None
                self._changes.pop(key, None)
                self._changes[key] = message.value()
            elif error.code() == KafkaError._PARTITION_EOF:
                self._end = message.offset()
                return
            else:
                raise_if_final(error)
                return
