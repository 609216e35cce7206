"""A real Apache Kafka broker on loopback, for tests and for `python -m infra.broker`."""

import argparse
import fcntl
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from clickloom_models.errors import ClickloomError

_HOST = "127.0.0.1"
_POM = Path(__file__).with_name("pom.xml")
_CACHE = Path(__file__).parent.parent / ".cache"
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"
_IMAGE = "apache/kafka:4.1.1"
_HEAP = "-Xmx512m"
_QUICK_START = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
_CLUSTER_ID = "Y2xpY2tsb29tLWJyb2tlcg"
_TIMEOUT_SECONDS = 180
# A killed broker may not register again until its session has run out.
QUICK_RESTART = {"broker.heartbeat.interval.ms": 500, "broker.session.timeout.ms": 3000}
_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 2,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 2,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    # So that a failover takes seconds.
    "group.min.session.timeout.ms": 1000,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
}

Properties = Mapping[str, object]


class NoBrokerError(ClickloomError):
    """This machine lacks the means to run a broker. One that fails to start is another error."""


class Broker:
    def __init__(self, bootstrap_servers: str) -> None:
        self.bootstrap_servers = bootstrap_servers

    def create_topic(self, partitions: int = 1, **config: object) -> str:
        """Return the unique name of a new topic. `retention_ms=5` sets `retention.ms`."""
        name = f"clickloom-{uuid.uuid4().hex[:12]}"
        settings = {key.replace("_", "."): str(value) for key, value in config.items()}
        admin = self._admin()
        topic = NewTopic(name, partitions, config=settings)
        admin.create_topics([topic], request_timeout=_TIMEOUT_SECONDS)[name].result()
        # The controller answers before the broker leads the new partitions.
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        ends = {TopicPartition(name, index): OffsetSpec.latest() for index in range(partitions)}
        while any(reply.exception() for reply in admin.list_offsets(ends).values()):
            if time.monotonic() > deadline:
                raise ClickloomError(f"Topic {name} has no leader. See the broker's log.")
            time.sleep(0.05)
        return name

    def _admin(self) -> AdminClient:
        return AdminClient({"bootstrap.servers": self.bootstrap_servers, "log_level": 0})

    def _answers(self) -> bool:
        try:
            return bool(self._admin().list_topics(timeout=1).brokers)
        except KafkaException:
            return False


class LocalBroker(Broker):
    """A child process, which can be killed and started again on the same data and ports."""

    def __init__(self, folder: Path, port: int, properties: Properties) -> None:
        self._java = ["java", _HEAP, *_QUICK_START, "-cp", f"{_jars()}/*"]
        port, controller_port = _free_ports(port, 0)
        super().__init__(f"{_HOST}:{port}")
        self._log = folder / "broker.log"
        self._file = folder / "server.properties"
        self._process: subprocess.Popen[bytes] | None = None
        settings = {**_settings(port, controller_port), "log.dirs": folder / "data", **properties}
        if added := properties.get("listeners"):  # beside the plain one, which we use ourselves
            for key in ("listeners", "advertised.listeners"):
                settings[key] = f"{_settings(port, controller_port)[key]},{added}"
        self._file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        storage = ["kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", str(self._file)]
        _run([*self._java, *storage], "Kafka refused its settings")

    def start(self) -> None:
        """Return once it answers clients."""
        if self._process is None or self._process.poll() is not None:
            with self._log.open("ab") as log:
                command = [*self._java, "kafka.Kafka", str(self._file)]
                self._process = subprocess.Popen(command, stdout=log, stderr=log)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                ending = self._log.read_text(errors="replace")[-3000:]
                raise ClickloomError(f"Kafka did not start. Its log ends:\n{ending}")

    def kill(self) -> None:
        """SIGKILL, as in a crash."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()


@contextmanager
def running_broker(properties: Properties | None = None) -> Iterator[Broker]:
    """The broker at CLICKLOOM_TEST_KAFKA, else a container, else Kafka's own jars.

    Server `properties` need a broker of our own, so with them the variable is passed over.
    """
    if (address := os.environ.get("CLICKLOOM_TEST_KAFKA")) and not properties:
        yield Broker(address)
    else:
        with _own_broker(properties or {}, port=0) as broker:
            yield broker


@contextmanager
def local_broker(properties: Properties | None = None, port: int = 0) -> Iterator[LocalBroker]:
    """Always from Kafka's own jars. Port 0 is any free one. The data is deleted on exit."""
    with tempfile.TemporaryDirectory(prefix="clickloom-kafka-") as folder:
        broker = LocalBroker(Path(folder), port, properties or {})
        try:
            broker.start()
            yield broker
        finally:
            broker.kill()


def _own_broker(properties: Properties, port: int) -> AbstractContextManager[Broker]:
    if (
        shutil.which("docker")
        and not subprocess.run(["docker", "info"], capture_output=True).returncode
    ):
        return _container_broker(properties, port)
    return local_broker(properties, port)


@contextmanager
def _container_broker(properties: Properties, port: int) -> Iterator[Broker]:
    from testcontainers.core.config import testcontainers_config
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    # The reaper would publish its port on every interface.
    testcontainers_config.ryuk_disabled = True
    port, controller_port = _free_ports(port, 0)
    settings = {**_settings(port, controller_port, bind=""), **properties}
    container = DockerContainer(_IMAGE).with_env("KAFKA_HEAP_OPTS", _HEAP)
    for key, value in settings.items():
        container.with_env("KAFKA_" + key.upper().replace(".", "_"), str(value))
    container.with_bind_ports(port, (_HOST, port))  # type: ignore[arg-type]
    with container.waiting_for(LogMessageWaitStrategy("Kafka Server started")):
        yield Broker(f"{_HOST}:{port}")


def _settings(port: int, controller_port: int, bind: str = _HOST) -> Properties:
    return {
        **_PROPERTIES,
        "listeners": f"PLAINTEXT://{bind}:{port},CONTROLLER://{_HOST}:{controller_port}",
        "advertised.listeners": f"PLAINTEXT://{_HOST}:{port}",
        "controller.quorum.voters": f"1@{_HOST}:{controller_port}",
    }


def _free_ports(*wanted: int) -> list[int]:
    with ExitStack() as held:
        try:
            servers = [held.enter_context(socket.create_server((_HOST, port))) for port in wanted]
        except (OSError, OverflowError) as error:
            raise ClickloomError(f"Cannot listen: {error}. Choose another --port.") from error
        return [server.getsockname()[1] for server in servers]


def _jars() -> Path:
    jars = _CACHE / f"kafka-{hashlib.sha256(_POM.read_bytes()).hexdigest()[:12]}"
    needed = ["java"] if jars.exists() else ["java", "mvn"]
    if missing := [program for program in needed if not shutil.which(program)]:
        raise NoBrokerError(
            f"Cannot run Kafka's jars without {' and '.join(missing)}. Install Java 25 and Maven. "
            "Most tests can also use Docker, or a broker named in CLICKLOOM_TEST_KAFKA."
        )
    _CACHE.mkdir(exist_ok=True)
    with (_CACHE / "kafka.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.exists():
            partial = jars.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            maven = ["mvn", "-q", "-B", "-f", str(_POM), _COPY_JARS, f"-DoutputDirectory={partial}"]
            _run(maven, "Maven could not fetch Kafka", NoBrokerError)
            partial.rename(jars)
    return jars


def _run(command: list[str], failure: str, error: type[ClickloomError] = ClickloomError) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise error(f"{failure}:\n{result.stdout[-3000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a throwaway Kafka broker on loopback.")
    parser.add_argument("--port", type=int, default=9092)
    port = parser.parse_args().port
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), _own_broker({}, port) as broker:
            print(f"Kafka is at {broker.bootstrap_servers}", flush=True)
            print("Ctrl-C stops it and deletes its data.", flush=True)
            signal.pause()
    except ClickloomError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
