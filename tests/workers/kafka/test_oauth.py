"""A real broker that takes unsigned tokens, and a token endpoint of our own."""

import base64
import json
import socket
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from infra.broker import local_broker
from tests.infra.broker_fixture import or_skip
from tests.workers.kafka.streams import Stream, shown
from tests.workers.kafka.test_security import PLAIN_LISTENERS

_LIFE_S = 6


class Tokens(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        claims = {"sub": "reader", "iat": int(time.time()), "exp": int(time.time()) + _LIFE_S}
        parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
        token = "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)
        body = json.dumps({"access_token": token}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Tokens) as server:
        server.status = 200
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_worker_outlasts_a_failed_refresh_and_its_expired_token(endpoint, tmp_path, caplog):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    login = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required"
    properties = {
        "listeners": f"SASL_PLAINTEXT://{address}",
        "listener.security.protocol.map": f"{PLAIN_LISTENERS},SASL_PLAINTEXT:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "connections.max.reauth.ms": 1000 * _LIFE_S,
        "listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config": (
            f'{login} unsecuredLoginStringClaim_sub="broker";'
        ),
    }
    client = {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "OAUTHBEARER",
        "sasl.oauthbearer.method": "oidc",
        "sasl.oauthbearer.client.id": "reader",
        "sasl.oauthbearer.client.secret": "dummy-s3cret",
        "sasl.oauthbearer.token.endpoint.url": f"http://127.0.0.1:{endpoint.server_port}/token",
    }
    with or_skip(local_broker(properties)) as broker:
        stream = Stream(broker, tmp_path)
        stream.set({f"kafka.client.{name}": value for name, value in client.items()})
        stream.set({"kafka.bootstrap_servers": address})
        with stream.running() as wait:
            stream.send([shown(1)])
            wait(lambda: stream.event_counts.impressions == 1)
            endpoint.status, expired_s = 400, time.time() + _LIFE_S + 2
            wait(lambda: "Waiting for an OAuth token" in caplog.text and time.time() > expired_s)
            endpoint.status = 200
            stream.send([shown(2)])
            wait(lambda: stream.event_counts.impressions == 2)
