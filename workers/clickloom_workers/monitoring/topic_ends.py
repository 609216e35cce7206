"""What the ends of a worker's topics show: its lag, and transactions that stay open."""

from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from confluent_kafka import OFFSET_END, KafkaException

from clickloom_featurestore.settings.settings import KafkaSettings
from clickloom_workers.kafka.client import close_soon, open_consumer
from clickloom_workers.kafka.offsets import UNCOMMITTED, edge_offsets
from clickloom_workers.kafka.watermark import Partition

_TIMEOUT_S = 4.0
_Offsets = dict[Partition, int]


class TopicEnds:
    """It asks on a thread of its own. `internal` topics have one partition, and no lag."""

    def __init__(self, kafka: KafkaSettings, internal: Collection[str] = ()) -> None:
        self._consumers = [open_consumer(kafka, kafka.group_id, each) for each in ({}, UNCOMMITTED)]
        self._inputs = kafka.topics
        # Asked from the start, or a worker that has never reached its topics would look well.
        self._firsts = {(topic, 0) for topic in (*kafka.topics, *internal)}
        self._thread = ThreadPoolExecutor(1, "ends")
        self._answer: Future[list[_Offsets]] | None = None
        self._offsets: _Offsets = {}
        self._open_since_s: dict[tuple[Partition, int], float] = {}
        self.lag: dict[str, int] = {}
        self.transactions_s: dict[str, float] = {}
        self.brokers_answer = True

    def update(self, committed: _Offsets, now_s: float) -> None:
        """Take the answer to the last question, and ask the next."""
        if self._answer is not None:
            if not self._answer.done():
                return
            self.lag, self.transactions_s = {}, {}
            try:
                self._take(now_s, *self._answer.result())
                self.brokers_answer = True
            except KafkaException:
                self.brokers_answer = False
        self._offsets = {at: offset for at, offset in committed.items() if at[0] in self._inputs}
        self._answer = self._thread.submit(self._ask, self._firsts | self._offsets.keys())

    def close(self) -> None:
        self._thread.shutdown()
        for consumer in self._consumers:
            close_soon(consumer)

    def _ask(self, partitions: set[Partition]) -> list[_Offsets]:
        for consumer in self._consumers:
            while consumer.poll(0) is not None:  # errors, which the worker's own consumer gets too
                pass
        return [edge_offsets(each, partitions, OFFSET_END, _TIMEOUT_S) for each in self._consumers]

    def _take(self, now_s: float, stable_ends: _Offsets, ends: _Offsets) -> None:
        """A stable end is where the oldest open transaction begins."""
        lag, earlier_s, self._open_since_s = Counter[str](), self._open_since_s, {}
        for at, end in ends.items():
            lag[at[0]] += max(end - self._offsets.get(at, end), 0)
            if stable_ends[at] < end:
                transaction = at, stable_ends[at]
                since_s = self._open_since_s[transaction] = earlier_s.get(transaction, now_s)
                self.transactions_s[at[0]] = max(now_s - since_s, self.transactions_s.get(at[0], 0))
        self.lag = {topic: lag[topic] for topic, _ in self._offsets}
