"""Watching the input topics for new partitions, without ever waiting for the brokers."""

import logging
import time
from typing import Any

from confluent_kafka import KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient

from clickloom_models.errors import ClickloomError
from clickloom_workers.kafka.client import is_denied
from clickloom_workers.kafka.watermark import Partition

RESET = (
    "To read the topics from their start, run the worker once with --reset-offsets; impressions "
    "already counted are dropped as duplicates."
)
_EVERY_S = 5.0
_log = logging.getLogger(__name__)


class TopicWatch:
    def __init__(
        self, admin: AdminClient, topics: set[str], ids: dict[str, str], remedy: str = RESET
    ) -> None:
        """`ids` are those that the topics had when they were last read."""
        self.ids = dict(ids)
        self.partitions: set[Partition] = set()
        self._admin, self._topics, self._remedy = admin, topics, remedy
        self._asked: dict[str, Any] = {}
        self._asked_at_s = -_EVERY_S

    @property
    def found_all(self) -> bool:
        return {topic for topic, _ in self.partitions} == self._topics

    def refresh(self) -> None:
        self._admin.poll(0)
        for topic, answer in list(self._asked.items()):
            if answer.done():
                del self._asked[topic]
                try:
                    found = answer.result()
                except KafkaException as error:
                    if is_denied(error.args[0]):
                        raise ClickloomError(
                            f"Cannot read {topic}: {error.args[0].str()}"
                        ) from error
                    _log.warning("Waiting for topic %s: %s", topic, error.args[0].str())
                else:
                    self.require_id(topic, str(found.topic_id))
                    self.partitions |= {(topic, each.id) for each in found.partitions}
        if not self._asked and time.monotonic() > self._asked_at_s + _EVERY_S:
            self._asked_at_s, names = time.monotonic(), TopicCollection(list(self._topics))
            self._asked = self._admin.describe_topics(names, request_timeout=_EVERY_S)

    def require_id(self, topic: str, topic_id: str) -> None:
        if self.ids.setdefault(topic, topic_id) != topic_id:
            raise ClickloomError(
                f"Topic {topic} is not the one that was read before: it was recreated, or these "
                f"are other brokers. {self._remedy}"
            )
