"""Connecting to the brokers."""

import logging
from typing import Any

from confluent_kafka import KafkaException, Producer

from clickloom_featurestore.settings import KafkaSettings
from clickloom_models.errors import ClickloomError


def client_config(settings: KafkaSettings, defaults: dict[str, Any]) -> dict[str, Any]:
    """librdkafka's settings: our defaults, then the user's."""
    if not settings.bootstrap_servers:
        raise ClickloomError(
            "No broker is set. Put bootstrap_servers under [kafka] in clickloom.toml, "
            "or set CLICKLOOM_KAFKA__BOOTSTRAP_SERVERS."
        )
    ours = {"bootstrap.servers": settings.bootstrap_servers, "logger": logging.getLogger("kafka")}
    return ours | defaults | dict(_dotted(settings.client))


def _dotted(table: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """TOML reads an unquoted `sasl.username` as nested tables. A variable has `_` for `.`."""
    pairs: list[tuple[str, Any]] = []
    for name, value in table.items():
        key = prefix + (name if "." in name else name.replace("_", "."))
        pairs += _dotted(value, f"{key}.") if isinstance(value, dict) else [(key, value)]
    return pairs


def open_producer(settings: KafkaSettings) -> Producer:
    """A producer that has reached the brokers."""
    try:
        producer = Producer(client_config(settings, {"linger.ms": 20, "enable.idempotence": True}))
        producer.list_topics(timeout=10)
    except KafkaException as error:
        raise ClickloomError(
            f"Cannot use Kafka at {settings.bootstrap_servers}: {error.args[0].str()}. "
            "Check kafka.bootstrap_servers and kafka.client."
        ) from error
    return producer
