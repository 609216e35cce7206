"""Connecting to the brokers, and taking messages from them."""

import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import filterfalse
from threading import Thread
from typing import Any, ClassVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer
from confluent_kafka.admin import AdminClient

from clickloom_featurestore.settings.settings import KafkaSettings
from clickloom_models.errors import ClickloomError
from clickloom_workers.kafka.secrets import Secrets
from clickloom_workers.kafka.watermark import Partition

_BATCH_MESSAGES = 32_768
_BATCH_BYTES = 32 << 20
_BATCH_S = 0.2
_TUNING = {"check.crcs": True, "fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100}
# Exactly-once rests on these, so kafka.client cannot change them.
_CONSUMER = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
}
_DENIED = (
    KafkaError._AUTHENTICATION,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
)
_BAD_CERTIFICATE = re.compile("certificate verify failed|alert (bad cert|certificate|unknown ca)")
_CUT_OFF = re.compile("transport failure|timed out|disconnected", re.IGNORECASE)
_NO_TOKEN = "Failed to acquire SASL OAUTHBEARER token"
_log = logging.getLogger("kafka")


class _RateLimit(logging.Filter):
    """In an outage, librdkafka reports each of dozens of attempts a second. Show one in a while."""

    _shown_s: ClassVar[dict[str, float]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        kind, now_s = record.getMessage()[:12], time.monotonic()
        if now_s < self._shown_s.get(kind, now_s):
            return False
        self._shown_s[kind] = now_s + 10
        return True


_log.addFilter(_RateLimit())


class _RedactingHandler(logging.Handler):
    """Passes on one client's log, without its secrets."""

    def __init__(self, secrets: Secrets) -> None:
        super().__init__()
        self._secrets = secrets

    def emit(self, record: logging.LogRecord) -> None:
        _log.log(record.levelno, "%s", self._secrets.hidden_in(record.getMessage()))


def dotted(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads an unquoted `sasl.username` as nested tables. A variable has `_` for `.`."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        key = prefix + (name if "." in name else name.replace("_", "."))
        flat |= dotted(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat


def _open[Client](
    kind: Callable[[dict[str, Any]], Client],
    settings: KafkaSettings,
    defaults: dict[str, Any],
    required: dict[str, Any],
) -> Client:
    if not settings.bootstrap_servers:
        raise ClickloomError(
            "No broker is set. Put bootstrap_servers under [kafka] in clickloom.toml, "
            "or set CLICKLOOM_KAFKA__BOOTSTRAP_SERVERS."
        )
    own = dotted(settings.client)
    secrets, log = Secrets(own), logging.Logger(_log.name)
    log.addHandler(_RedactingHandler(secrets))
    common = {"bootstrap.servers": settings.bootstrap_servers, "logger": log}
    common["error_cb"] = _LoginWatch(secrets)
    try:
        return kind(common | defaults | own | required)
    except KafkaException as error:
        cause = secrets.hidden_in(error.args[0].str())
        raise ClickloomError(f"kafka.client was refused: {cause}") from None


class _LoginWatch:
    """Raises the errors that librdkafka would retry for ever. An outage is waited out."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets, self._token_has_failed = secrets, False

    def __call__(self, error: KafkaError) -> None:
        cause = self._secrets.hidden_in(error.str())
        is_login = error.code() == KafkaError._AUTHENTICATION
        # librdkafka asks for a token again. Meanwhile the brokers may refuse the expired one.
        self._token_has_failed |= _NO_TOKEN in cause
        if is_login and self._token_has_failed:
            _log.warning("Waiting for an OAuth token: %s. Check sasl.* if this lasts.", cause)
        elif _BAD_CERTIFICATE.search(cause):
            raise ClickloomError(f"TLS with Kafka failed: {cause}. Check ssl.* in kafka.client.")
        elif is_login and not _CUT_OFF.search(cause):
            raise ClickloomError(f"Kafka refused the login: {cause}. Check sasl.* in kafka.client.")


def open_admin(settings: KafkaSettings) -> AdminClient:
    return _open(AdminClient, settings, {}, {})


def open_consumer(
    settings: KafkaSettings, group: str, required: dict[str, Any] | None = None
) -> Consumer:
    return _open(Consumer, settings, _TUNING, _CONSUMER | {"group.id": group} | (required or {}))


def open_producer(settings: KafkaSettings, required: dict[str, Any] | None = None) -> Producer:
    required = {"enable.idempotence": True} | (required or {})
    return _open(Producer, settings, {"linger.ms": 10}, required)


def within(seconds: float, call: Callable[[], object]) -> None:
    """Make a call that librdkafka may never return from, and leave it behind if it takes longer."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT, f"no answer in {seconds:g} s"))
    outcome.result()


def close_soon(consumer: Consumer) -> None:
    """Give up after 2 s: with the brokers down, closing would block for most of a minute."""
    with suppress(KafkaException, ClickloomError):
        within(2, consumer.close)


def poll(
    consumer: Consumer, at_once: int = 2048, *, since_s: float | None = None
) -> tuple[list[Message], list[Message]]:
    """Up to a batch of messages, and apart from them the notices: errors and partition ends.

    It waits up to `_BATCH_S` from now, or from `since_s` on the monotonic clock.
    """
    polled: list[Message] = []
    deadline_s, size = (since_s or time.monotonic()) + _BATCH_S, 0
    while len(polled) < _BATCH_MESSAGES and size < _BATCH_BYTES:
        # Past the deadline, this takes only what has been fetched already.
        some = consumer.consume(at_once, max(deadline_s - time.monotonic(), 0))
        polled += some
        size += sum(map(len, some))
        if len(some) < at_once:
            break
    notices = list(filter(Message.error, polled))
    return (list(filterfalse(Message.error, polled)) if notices else polled), notices


def partition_of(message: Message) -> Partition:
    return message.topic() or "", message.partition() or 0


def is_denied(error: KafkaError) -> bool:
    return error.code() in _DENIED


def raise_if_final(error: KafkaError) -> None:
    """Only logs the errors that librdkafka retries until the brokers are back."""
    if error.fatal() or is_denied(error) or error.code() == KafkaError._BAD_MSG:
        raise ClickloomError(f"Kafka stopped the worker: {error.str()}")
    _log.warning("%s", error.str())
