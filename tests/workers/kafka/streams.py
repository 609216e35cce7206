"""One input topic, read by an embedded worker or by a cluster's join worker and replica."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from clickloom_workers.jobs.cluster_host import run_host
from clickloom_workers.jobs.worker import run_worker
from tests.conftest import new_project, wait_until
from tests.infra.topics import kafka_settings

START_S = 1772359200


def shown(number, **fields):
    usual = {"timestamp": START_S, "impression_id": f"i{number}", "ad_id": "a", "position": 1}
    return usual | fields


class Stream:
    def __init__(self, broker, folder, *, is_cluster=False, partitions=1, **topic_config):
        self.broker, self._folder, self._is_cluster = broker, folder, is_cluster
        self.topic = broker.create_topic(partitions, **topic_config)
        self._settings = kafka_settings(broker, self.topic, self.topic)
        self.set({"cluster.name": self.topic, "cluster.timeout": "4s"})

    def set(self, settings):
        self._settings |= settings
        self.project = new_project(self._folder, self._settings)

    def send(self, records, **options):
        client = {"bootstrap.servers": self.broker.bootstrap_servers, "batch.size": 16384}
        producer = Producer(client | {"message.max.bytes": 8 << 20})
        failures = []
        for each in records:
            value = each if isinstance(each, bytes) else json.dumps(each)
            producer.produce(self.topic, value, callback=lambda e, _: failures.append(e), **options)
        assert producer.flush(60) == 0 and not any(failures)

    def messages(self, count, topic=None):
        client = {"bootstrap.servers": self.broker.bootstrap_servers, "group.id": self.topic}
        with Consumer(client | {"enable.auto.commit": False}) as consumer:
            consumer.assign([TopicPartition(topic or self.topic, 0, OFFSET_BEGINNING)])
            return consumer.consume(count, 30)

    @property
    def event_counts(self):
        return self.project.manifest().event_counts

    @contextmanager
    def running(self, **options):
        """Gives a function that waits for a condition, and raises what stops a worker."""
        stop = Event()
        with ThreadPoolExecutor() as pool:
            if self._is_cluster:
                jobs = [
                    pool.submit(run_host, self.project, stop, roles=["store"]),
                    pool.submit(run_host, self.project, stop, roles=["join"], **options),
                ]
            else:
                jobs = [pool.submit(run_worker, self.project, stop, **options)]

            def wait(condition):
                wait_until(lambda: [job.result() for job in jobs if job.done()] or condition(), 60)

            try:
                yield wait
            finally:
                stop.set()
        for job in jobs:
            job.result()

    def read_until(self, condition, **options):
        with self.running(**options) as wait:
            wait(lambda: condition(self.event_counts))
