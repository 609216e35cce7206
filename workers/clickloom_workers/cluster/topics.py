"""The internal topics: made if they are absent, and checked if they are not."""

import logging
from threading import Event
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, ResourceType

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.kafka.client import is_denied, open_admin

_TIMEOUT_S = 5.0
_log = logging.getLogger(__name__)


class Names(NamedTuple):
    """Each topic has one partition."""

    cluster: str
    events: str  # everything that the replicas apply, in the order that they apply it
    origin: str  # its first message is the state that the cluster began with
    matrix: str
    models: str

    @property
    def join_group(self) -> str:
        return f"{self.cluster}.join"

    @classmethod
    def of(cls, settings: Settings) -> Names:
        name = settings.cluster.name or settings.kafka.group_id
        return cls(name, *(f"{name}.{topic}" for topic in cls._fields[1:]))


def ensure_topics(settings: Settings, stop: Event) -> None:
    """Waits for the brokers, unless stopped."""
    names, admin = Names.of(settings), open_admin(settings.kafka)
    retention_ms = settings.cluster.retention.us // 1000 or -1
    compacted = {"cleanup.policy": "compact", "segment.bytes": str(64 << 20)}
    wanted = {
        names.events: {
            "cleanup.policy": "delete",
            "retention.ms": str(retention_ms),
            "retention.bytes": "-1",
        },
        names.origin: {"cleanup.policy": "delete", "retention.ms": "-1"},
        names.matrix: compacted,
        names.models: compacted,
    }
    if settings.kafka.dead_letter_topic:
        wanted[settings.kafka.dead_letter_topic] = {}
    while wanted and not stop.is_set():
        topic, config = next(iter(wanted.items()))
        try:
            _ensure(admin, topic, config, settings.cluster.replication)
            del wanted[topic]
        except KafkaException as error:
            cause = error.args[0]
            if is_denied(cause) or cause.code() == KafkaError.INVALID_REPLICATION_FACTOR:
                options = " ".join(f"--config {key}={value}" for key, value in config.items())
                raise ClickloomError(
                    f"Cannot make or check topic {topic}: {cause.str()} Have it made with "
                    f"`kafka-topics.sh --create --topic {topic} --partitions 1 {options}`, and "
                    "let this user read, write and describe it and its configs."
                ) from error
            _log.warning("Waiting for topic %s: %s", topic, cause.str())
            admin.poll(0)
            stop.wait(0.5)


def _ensure(admin: AdminClient, topic: str, config: dict[str, str], replication: int) -> None:
    known = admin.list_topics(timeout=_TIMEOUT_S)
    if topic not in known.topics:
        new = NewTopic(topic, 1, replication or min(3, len(known.brokers)), config=config)
        admin.create_topics([new], request_timeout=_TIMEOUT_S)[topic].result()
        return
    if not config:
        return
    resource = ConfigResource(ResourceType.TOPIC, topic)
    entries = admin.describe_configs([resource], request_timeout=_TIMEOUT_S)[resource].result()
    found = {key: entry.value for key, entry in entries.items()}
    found["partitions"] = str(len(known.topics[topic].partitions))
    needed = {"partitions": "1", "cleanup.policy": config["cleanup.policy"]}
    if config.get("retention.ms") == "-1":
        needed["retention.ms"] = "-1"
    elif 0 <= int(found["retention.ms"]) < int(config.get("retention.ms", 0)):
        _log.warning(
            "Topic %s keeps less than cluster.retention. Set its retention.ms to %s.",
            topic,
            config["retention.ms"],
        )
    if int(found["max.message.bytes"]) < 1_000_000:
        needed["max.message.bytes"] = "1048588"
    for key, value in needed.items():
        if found[key] != value:
            raise ClickloomError(
                f"Topic {topic} has {key} {found[key]}, and needs {value}. "
                "Change it, or set cluster.name so that other topics are used."
            )
