from itertools import count

import pytest

from tests.infra.topics import kafka_settings
from tests.workers.cluster.hosts import Host


class Cluster:
    """Hosts that share one input topic and one cluster name."""

    def __init__(self, folder, broker):
        self.topic, self.hosts = broker.create_topic(4), []
        self.settings = kafka_settings(broker, self.topic, self.topic) | {
            "cluster.name": self.topic
        }
        self._folders = (folder / f"host{number}" for number in count())

    def host(self, *arguments, settings=None):
        self.hosts.append(Host(next(self._folders), self.settings | (settings or {}), *arguments))
        return self.hosts[-1]


@pytest.fixture
def cluster(tmp_path, broker):
    cluster = Cluster(tmp_path, broker)
    yield cluster
    for host in cluster.hosts:
        host.kill()
