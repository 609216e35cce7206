from contextlib import closing

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from clickloom_featurestore.settings.settings import KafkaSettings
from clickloom_workers.monitoring import topic_ends
from clickloom_workers.monitoring.topic_ends import TopicEnds
from tests.conftest import wait_until


def watching(broker, topic, internal=()):
    topics = {"impressions_topic": topic, "clicks_topic": topic}
    kafka = KafkaSettings(bootstrap_servers=broker.bootstrap_servers, **topics)
    return closing(TopicEnds(kafka, internal))


def test_open_transaction_ages_until_it_ends(broker):
    topic, internal = broker.create_topic(1), broker.create_topic(1)
    producer = Producer({"bootstrap.servers": broker.bootstrap_servers, "transactional.id": topic})
    producer.init_transactions(120)
    producer.begin_transaction()
    producer.produce(internal, b"held")
    producer.flush(60)

    def at(now_s):
        ends.update({(topic, 0): 0}, now_s)
        return ends.transactions_s

    with watching(broker, topic, [internal]) as ends:
        wait_until(lambda: at(100) == {internal: 0})
        wait_until(lambda: at(800) == {internal: 700})
        assert ends.lag == {topic: 0}
        producer.abort_transaction(60)
        wait_until(lambda: at(900) == {} and ends.lag)


def test_brokers_do_not_answer_for_a_topic_until_it_is_made(broker):
    admin = AdminClient({"bootstrap.servers": broker.bootstrap_servers})
    with watching(broker, topic := f"{broker.create_topic(1)}-later") as ends:
        wait_until(lambda: ends.update({}, 0) or not ends.brokers_answer)
        admin.create_topics([NewTopic(topic, 1)])[topic].result()
        wait_until(lambda: ends.update({}, 0) or ends.brokers_answer)


def test_questions_that_time_out_do_not_crash_the_process(broker, monkeypatch):
    with watching(broker, topic := broker.create_topic(1)) as ends:
        for timeout_ms in (1, 2, 3) * 20:
            monkeypatch.setattr(topic_ends, "_TIMEOUT_S", timeout_ms / 1000)
            ends.update({(topic, 0): 0}, 0)
            wait_until(ends._answer.done, every_s=0.005)
        monkeypatch.undo()
        wait_until(lambda: ends.update({(topic, 0): 0}, 0) or ends.lag == {topic: 0})
