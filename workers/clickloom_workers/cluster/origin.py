"""What a cluster began with. Replicas agree only if they start from the same state and settings.

The first replica to start writes it. If several do so at once, the topic's first message counts.
"""

import logging
from contextlib import closing
from secrets import token_hex
from threading import Event
from typing import Any

import msgspec
from confluent_kafka import OFFSET_BEGINNING, KafkaError, TopicPartition

from clickloom_featurestore.log.manifest import EventCounts, Manifest
from clickloom_featurestore.settings.settings import Settings, differing
from clickloom_featurestore.storage.atomic_files import STORED_NAMES
from clickloom_models.errors import ClickloomError
from clickloom_workers.cluster.topics import Names
from clickloom_workers.kafka.client import open_consumer, open_producer, raise_if_final
from clickloom_workers.kafka.outgoing import Outgoing, deliver
from clickloom_workers.kafka.source import SOURCE

PROTOCOL = 1  # of everything on the internal topics
_log = logging.getLogger(__name__)


class Origin(msgspec.Struct, rename=STORED_NAMES):
    protocol: int
    token: str  # tells this cluster from an earlier one of the same name
    settings: dict[str, Any]
    event_counts: EventCounts
    position: dict[str, Any]  # in the input topics, if an embedded worker read them before


def _shared_settings(settings: Settings) -> dict[str, Any]:
    return settings.fingerprint() | {
        "join.window": settings.join.window.us,
        "join.skew": settings.join.skew.us,
        "kafka.impressions_topic": settings.kafka.impressions_topic,
        "kafka.clicks_topic": settings.kafka.clicks_topic,
        "retention.log": settings.retention.log.us,
    }


def find_origin(settings: Settings, stop: Event, founder: Manifest | None = None) -> Origin | None:
    """Wait for the origin, offering `founder` if there is none. None if stopped meanwhile."""
    names = Names.of(settings)
    with closing(open_consumer(settings.kafka, names.cluster)) as consumer:
        consumer.assign([TopicPartition(names.origin, 0, OFFSET_BEGINNING)])
        while not stop.is_set():
            if (message := consumer.poll(0.2)) is None:
                continue
            if (error := message.error()) is None:
                return _checked(msgspec.json.decode(message.value() or b"", type=Origin), settings)
            if error.code() != KafkaError._PARTITION_EOF:
                raise_if_final(error)
            elif founder is None:
                _log.warning("Waiting for the first worker with the store role to start.")
            else:
                position, shared = founder.sources.get(SOURCE, {}), _shared_settings(settings)
                origin = Origin(PROTOCOL, token_hex(4), shared, founder.event_counts, position)
                offer = Outgoing(names.origin, msgspec.json.encode(origin))
                deliver(open_producer(settings.kafka), [offer], stop)
    return None


def _checked(origin: Origin, settings: Settings) -> Origin:
    name = Names.of(settings).cluster
    if origin.protocol != PROTOCOL:
        raise ClickloomError(f"Cluster {name} runs another version of clickloom. Install that one.")
    if changed := differing(origin.settings, _shared_settings(settings)):
        raise ClickloomError(
            f"Cluster {name} runs with other values of {', '.join(changed)}. Use the same "
            "clickloom.toml on every host. For another project, or to change these, set a new "
            "cluster.name."
        )
    return origin
