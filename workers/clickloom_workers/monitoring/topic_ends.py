"""What the ends of a worker's topics show: its lag, and transactions that stay open."""

from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from confluent_kafka import IsolationLevel, TopicPartition
from confluent_kafka.admin import OffsetSpec
from msgspec.structs import replace

from clickloom_featurestore.settings import KafkaSettings
from clickloom_workers.kafka.client import open_admin
from clickloom_workers.kafka.marks import Partition

_TIMEOUT_S = 10
_Answers = dict[Partition, Future[Any]]


class TopicEnds:
    """It never waits for a broker. `internal` topics have one partition, and no lag is taken."""

    def __init__(self, kafka: KafkaSettings, internal: Collection[str] = ()) -> None:
        client = kafka.client | {"allow.auto.create.topics": False}  # asking would create them
        self._admin, self._inputs = open_admin(replace(kafka, client=client)), kafka.topics
        # Asked from the start, or a worker that has never reached its topics would look well.
        self._firsts = {(topic, 0) for topic in (*kafka.topics, *internal)}
        self._offsets: dict[Partition, int] = {}
        self._ends: _Answers = {}
        self._stable_ends: _Answers = {}  # where the oldest open transaction begins
        self._open_since_s: dict[tuple[Partition, int], float] = {}
        self.lag: dict[str, int] = {}
        self.transactions_s: dict[str, float] = {}
        self.brokers_answer = True

    def update(self, committed: dict[Partition, int], now_s: float) -> None:
        """Take the answers to the last questions, and ask the next."""
        self._admin.poll(0)
        answers = [*self._ends.values(), *self._stable_ends.values()]
        if not all(answer.done() for answer in answers):
            return
        self.brokers_answer = not any(answer.exception() for answer in answers)
        self.lag, self.transactions_s = {}, {}
        if self.brokers_answer:
            self._take(now_s)
        self._offsets = {at: offset for at, offset in committed.items() if at[0] in self._inputs}
        self._stable_ends = self._ask(IsolationLevel.READ_COMMITTED)
        self._ends = self._ask(IsolationLevel.READ_UNCOMMITTED)

    def _take(self, now_s: float) -> None:
        lag, earlier_s, self._open_since_s = Counter[str](), self._open_since_s, {}
        for at, answer in self._ends.items():
            end, stable_end = answer.result().offset, self._stable_ends[at].result().offset
            lag[at[0]] += max(end - self._offsets.get(at, end), 0)
            if stable_end < end:
                since_s = self._open_since_s[at, stable_end] = earlier_s.get(
                    (at, stable_end), now_s
                )
                self.transactions_s[at[0]] = max(now_s - since_s, self.transactions_s.get(at[0], 0))
        self.lag = {topic: lag[topic] for topic, _ in self._offsets}

    def _ask(self, level: IsolationLevel) -> _Answers:
        latest: Any = OffsetSpec.latest()
        asked = {TopicPartition(*at): latest for at in self._firsts | self._offsets.keys()}
        answers = self._admin.list_offsets(asked, isolation_level=level, request_timeout=_TIMEOUT_S)
        return {(at.topic, at.partition): answer for at, answer in answers.items()}
