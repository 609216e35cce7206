from confluent_kafka import Producer

from clickloom_featurestore.settings import KafkaSettings
from clickloom_workers.monitoring import topic_ends
from clickloom_workers.monitoring.topic_ends import TopicEnds
from tests.conftest import wait_until


def watching(broker, topic, internal=()):
    topics = {"impressions_topic": topic, "clicks_topic": topic}
    return TopicEnds(KafkaSettings(bootstrap_servers=broker.bootstrap_servers, **topics), internal)


def test_open_transaction_ages_until_it_ends(broker):
    topic, internal = broker.create_topic(1), broker.create_topic(1)
    producer = Producer({"bootstrap.servers": broker.bootstrap_servers, "transactional.id": topic})
    producer.init_transactions(120)
    producer.begin_transaction()
    producer.produce(internal, b"held")
    producer.flush(60)
    ends = watching(broker, topic, [internal])

    def at(now_s):
        ends.update({(topic, 0): 0}, now_s)
        return ends.transactions_s

    wait_until(lambda: at(100) == {internal: 0})
    wait_until(lambda: at(800) == {internal: 700})
    assert ends.lag == {topic: 0}
    producer.abort_transaction(60)
    wait_until(lambda: at(900) == {} and ends.lag)


def test_worker_that_has_never_reached_its_topic_is_not_answered(broker, monkeypatch):
    monkeypatch.setattr(topic_ends, "_TIMEOUT_S", 0.5)
    ends = watching(broker, "misspelled")
    wait_until(lambda: ends.update({}, 0) or not ends.brokers_answer)
