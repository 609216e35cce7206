import json
import logging
import socket
import subprocess
import traceback
from threading import Event, Timer

import pytest
from confluent_kafka import admin as acl
from rich.pretty import pretty_repr

from clickloom_featurestore.settings.loading import make_settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.cluster_host import run_host
from clickloom_workers.jobs.status import status
from clickloom_workers.jobs.worker import run_worker
from clickloom_workers.kafka.client import open_admin
from clickloom_workers.kafka.framing import Unframer
from infra.broker import NoBrokerError, local_broker
from tests.infra.topics import produce_lines
from tests.workers.jobs.test_worker import impressions

PASSWORD = "open-s3same"
PLAIN_LISTENERS = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT"


def certificate(folder):
    """Self-signed, for loopback. server.pem has it with its key."""
    key, public = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -addext"
    names = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", public]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    (folder / "server.pem").write_text(key.read_text() + public.read_text())
    return str(public)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """Settings for a user who may read one topic of 20 impressions, and create none."""
    trusted = certificate(folder := tmp_path_factory.mktemp("tls"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    login = "org.apache.kafka.common.security.plain.PlainLoginModule required"
    properties = {
        "listeners": f"SASL_SSL://{address}",
        "listener.security.protocol.map": f"{PLAIN_LISTENERS},SASL_SSL:SASL_SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "server.pem",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": f'{login} user_reader="{PASSWORD}";',
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    try:
        with local_broker(properties) as broker:
            admin = acl.AdminClient({"bootstrap.servers": broker.bootstrap_servers})
            read = ("User:reader", "*", acl.AclOperation.READ, acl.AclPermissionType.ALLOW)
            grants = [
                acl.AclBinding(kind, "*", acl.ResourcePatternType.LITERAL, *read)
                for kind in (acl.ResourceType.TOPIC, acl.ResourceType.GROUP)
            ]
            for granted in admin.create_acls(grants).values():
                granted.result()
            produce_lines(broker, impressions(topic := broker.create_topic(1), range(20)))
            yield {
                "kafka.bootstrap_servers": address,
                "kafka.impressions_topic": topic,
                "kafka.clicks_topic": topic,
                "kafka.client.security.protocol": "SASL_SSL",
                "kafka.client.sasl.mechanism": "PLAIN",
                "kafka.client.sasl.username": "reader",
                "kafka.client.sasl.password": PASSWORD,
                "kafka.client.ssl.ca.location": trusted,
            }
    except NoBrokerError as error:
        pytest.skip(str(error))


def refusal_of(job, *arguments):
    """All that a traceback would show, less the lines of source."""
    with pytest.raises(ClickloomError) as caught:
        job(*arguments)
    lines = traceback.format_exception(caught.value)
    return "".join(line for line in lines if not line.startswith("  File"))


@pytest.fixture
def stop():
    """Ends a worker that waits where it should have failed."""
    timer = Timer(60, (event := Event()).set)
    timer.start()
    yield event
    timer.cancel()


def test_worker_reads_over_sasl_and_tls_and_keeps_no_password(secured, make_project, stop, caplog):
    caplog.set_level(logging.DEBUG)
    project = make_project(secured | {"kafka.client.debug": "security,conf"})
    assert run_worker(project, stop, until_caught_up=True).impressions == 20
    shown = (caplog.text, repr(project), pretty_repr(project.settings), str(status(project)))
    assert "SASL" in caplog.text and PASSWORD not in "".join(shown)
    stored = [path for path in (project.folder / "state").rglob("*") if path.is_file()]
    assert stored and not any(PASSWORD.encode() in path.read_bytes() for path in stored)


@pytest.mark.parametrize("job", [run_worker, run_host])
def test_wrong_password_stops_the_worker(secured, make_project, stop, caplog, job):
    project = make_project(secured | {"kafka.client.sasl.password": "wrong-s3same"})
    refusal = refusal_of(job, project, stop)
    assert "Invalid username or password" in refusal and "s3same" not in refusal + caplog.text


def test_untrusted_certificate_stops_the_worker(secured, make_project, stop, tmp_path):
    project = make_project(secured | {"kafka.client.ssl.ca.location": certificate(tmp_path)})
    assert "certificate verify failed" in refusal_of(run_worker, project, stop)


def test_user_who_may_not_create_topics_is_told_how_to_have_them_made(secured, make_project, stop):
    refusal = refusal_of(run_host, make_project(secured), stop)
    assert "kafka-topics.sh --create --topic clickloom.events" in refusal


@pytest.mark.parametrize(
    "table",
    [
        {"bootstrap_servers": f"SASL_SSL://reader:{PASSWORD}@OWN"},
        {"client": {"sasl.pasword": PASSWORD}},
        {"client": {"sasl.password": PASSWORD, "sasl.mechanism": PASSWORD, "acks": PASSWORD}},
        {"client": {"sasl.jaas.config": f'password="{PASSWORD}";'}},
        {"schema_registry": {"url": f"ftp://reader:{PASSWORD}@OWN"}},
        {"schema_registry": {"url": f"reader:{PASSWORD}@OWN"}},
        {"schema_registry": {"url": "http://OWN", "basic.auth.user.info": PASSWORD}},
    ],
)
def test_refused_settings_show_no_password(table):
    def connect(own):
        kafka = json.loads(json.dumps(table).replace("OWN", own))
        settings = make_settings({"kafka": kafka, "cluster": {"backup": f"s3://a:{PASSWORD}@b"}})
        assert PASSWORD not in repr(settings) + repr(settings.cluster)
        Unframer(settings, None)
        open_admin(make_settings({"kafka": kafka | {"bootstrap_servers": own}}).kafka)

    with socket.create_server(("127.0.0.1", 0)) as own:
        assert PASSWORD not in refusal_of(connect, f"127.0.0.1:{own.getsockname()[1]}")
