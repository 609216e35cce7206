import http.client
import json
import math
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from unittest.mock import ANY

import pytest
from click.testing import CliRunner
from fastapi.openapi.models import OpenAPI
from feast import FeatureStore
from starlette.testclient import TestClient

from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.settings.families import AD_FIELDS, ATTRIBUTES
from clickloom_models.errors import ClickloomError
from clickloom_workers.cli.main import app
from clickloom_workers.serving.app import create_app
from clickloom_workers.serving.options import TOKEN_VARIABLE, ServeOptions
from tests.conftest import COMMAND, clickloom, wait_until

READY = {"status": "ready", "model_version": 1, "data_age_seconds": ANY}


class Client:
    def __init__(self, port):
        self.port = port

    def send(self, path, body=None, **headers):
        data = json.dumps(body) if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def score(self, **request):
        status, reply = self.send("/score", request)
        assert status == 200, reply
        return reply

    def probabilities(self, **request):
        return [ad["click_probability"] for ad in self.score(**request)["ads"]]


@contextmanager
def serving(folder, *options, token=""):
    command = [*COMMAND, "-C", folder, "serve", "--port", "0", *options]
    environment = os.environ | {TOKEN_VARIABLE: token}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = process.stderr.readline()
            address = re.search(r"http://127\.0\.0\.1:(\d+)", line)
            assert address, line
            yield Client(int(address[1]))
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


@pytest.fixture(scope="module")
def server(trained):
    with serving(trained.folder, "--max-ads", "50", "--max-body-bytes", "20000") as client:
        yield client


@pytest.fixture(scope="module")
def page(shown):
    asked = next(row for row in reversed(shown) if row.get("user_id") and row.get("age"))
    ads = list(dict.fromkeys(row["ad_id"] for row in shown[-30:]))
    return {"query": asked["query"], "user_id": asked["user_id"], "device": "tablet", "ads": ads}


def test_probabilities_and_features_equal_feasts(server, trained, page):
    store, shared = FeatureStore(str(trained.folder)), page.keys() - {"ads"}
    rows = [{name: page[name] for name in shared} | {"ad_id": ad} for ad in page["ads"]]
    expected = store.get_online_features(
        store.get_feature_service("click_features"), rows
    ).to_dict()
    reply = server.score(**page, features=True)
    assert reply["model_version"] == 1 and "order" not in reply
    for name in ("ad_id", "click_probability"):
        assert [ad[name] for ad in reply["ads"]] == expected[name]
    names = expected.keys() - {*shared, "ad_id", "click_probability", "model_version"}
    assert {n: [ad["features"][n] for ad in reply["ads"]] for n in names} == {
        n: expected[n] for n in names
    }


def test_a_lower_position_is_clicked_less(server, page):
    top, low = (server.probabilities(**page, position=position) for position in (1, 4))
    assert top == server.probabilities(**page) and sum(low) < 0.8 * sum(top)


def test_an_ad_given_by_its_text_scores_as_a_new_ad_of_its_owners(server, shown):
    row = shown[-1]
    fields = {name: row[name] for name in AD_FIELDS if name in row}
    ads = [row["ad_id"], fields, {"ad_id": row["ad_id"], "title": "zzzz"}]
    reply = server.score(query=row["bid_term"], ads=ads, features=True)
    known, new, retitled = (ad["features"] for ad in reply["ads"])
    assert reply["ads"][1]["ad_id"] is None and new["ad_impressions"] is None
    for name in ("cosine_title", "advertiser_coec", "url_word_share"):
        assert new[name] == known[name] is not None
    assert retitled["cosine_title"] is None and retitled["ad_coec"] == known["ad_coec"]


def test_a_new_users_attributes_can_be_given(server, shown):
    row = next(row for row in reversed(shown) if row.get("user_id") and row.get("age"))
    given = {name: row[name] for name in ATTRIBUTES if name in row}
    known, new = (
        server.score(ads=[7], features=True, **user)["ads"][0]["features"]
        for user in ({"user_id": row["user_id"]}, given)
    )
    assert new["user_coec"] is None
    assert new["demographic_coec"] == known["demographic_coec"] is not None


def test_an_explanation_adds_up_to_the_log_odds(server, page):
    for ad in server.score(**page, explain=True, position=2)["ads"]:
        effects = list(ad["explanation"]["contributions"].values())
        odds = ad["click_probability"] / (1 - ad["click_probability"])
        assert ad["explanation"]["base"] + sum(effects) == pytest.approx(math.log(odds), abs=1e-4)
        assert effects == sorted(effects, key=abs, reverse=True)


def test_bids_give_the_order_and_the_second_prices(server, page):
    ads = [{"ad_id": ad, "bid": 1 + number % 4} for number, ad in enumerate(page["ads"])]
    reply = server.score(**page | {"ads": ads})
    ranked = [reply["ads"][at] | ads[at] for at in reply["order"]]
    revenues = [ad["bid"] * ad["click_probability"] for ad in ranked]
    assert revenues == sorted(revenues, reverse=True)
    assert [ad["rank"] for ad in ranked] == list(range(1, len(ads) + 1))
    paid = [ad["cost_per_click"] * ad["click_probability"] for ad in ranked]
    assert paid == pytest.approx([*revenues[1:], 0])
    assert server.score(ads=[]) == {"model_version": 1, "data_age_seconds": ANY, "ads": []}


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "truncated"),
        (b'{"ads": ["\xff"]}', 400, "UTF-8"),
        ({"query": "q"}, 400, "ads"),
        ({"ads": ["a"], "querry": "q"}, 400, "querry"),
        ({"ads": ["a"], "position": 0}, 400, "position"),
        ({"ads": [{"ad_id": "a", "bid": -1}]}, 400, "ads[0].bid"),
        ({"ads": [{"ad_id": "a", "bid": 1}, "b"]}, 400, "ads[1] has no bid"),
        ({"ads": ["a"], "query": "q" * 5000}, 400, "4096"),
        ({"ads": ["a"] * 51}, 413, "50 ads"),
        (b" " * 20001, 413, "20000 bytes"),
        ([b" " * 15000] * 2, 413, "20000 bytes"),  # in chunks, with no length
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_request_is_refused_with_its_cause(server, body, status, message):
    found, reply = server.send("/score", body)
    assert found == status and message in reply["error"]


def test_stalled_requests_are_cut_off_and_a_busy_connection_is_not(server):
    head = b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n"
    beginnings = {"nothing": b"", "headers": head[:30], "body": head + b"{", "trickle": head}
    with ExitStack() as stack:
        busy = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", server.port)))
        busy.connect()
        sockets, replies = {}, {}
        for name, beginning in beginnings.items():
            sockets[name] = stack.enter_context(socket.create_connection((busy.host, busy.port)))
            sockets[name].sendall(beginning)
            sockets[name].setblocking(False)

        def all_cut():
            for name in sockets.keys() - replies.keys():
                with suppress(BlockingIOError):
                    replies[name] = sockets[name].recv(1000)[:12]
            if "trickle" not in replies:
                sockets["trickle"].send(b" ")
            busy.request("POST", "/score", b'{"ads": []}')
            assert json.load(busy.getresponse())["ads"] == []
            return replies.keys() == sockets.keys()

        wait_until(all_cut, seconds=30, every_s=0.3)
        assert replies["body"] == replies["trickle"] == b"HTTP/1.1 408"
        assert {sockets[name].recv(1) for name in ("nothing", "headers")} == {b""}


def test_ready_and_score_give_the_age_of_the_data(server, trained, page):
    replies = server.send("/ready")[1], server.score(**page), server.score(ads=[])
    age_s = max(time.time() - trained.manifest().newest_us / 1e6, 0)
    assert age_s > 0
    assert [each["data_age_seconds"] for each in replies] == pytest.approx([age_s] * 3, abs=60)


def test_model_with_no_counted_events_is_not_ready(trained, make_project):
    project = make_project()
    shutil.copytree(trained.models, project.models)
    with serving(project.folder) as client:
        for status, reply in (client.send("/ready"), client.send("/score", {"ads": ["a"]})):
            assert status == 503 and "No events" in reply["error"]


def test_lookup_that_fails_gives_503_until_the_state_is_mended(trained, monkeypatch):
    """The damage touches one ad, and the first reader to meet it never recovers."""
    read, is_damaged, spoiled = OnlineReader.read, True, []

    def read_damaged(reader, columns, *others):
        if reader in spoiled or (is_damaged and "bad" in columns["ad_id"]):
            spoiled[:] = spoiled or [reader]
            raise ClickloomError("7.sst is damaged.")
        return read(reader, columns, *others)

    monkeypatch.setattr(OnlineReader, "read", read_damaged)
    client = TestClient(create_app(trained, ServeOptions()), "http://localhost")
    replies = [client.post("/score", json={"ads": ["bad"]}), client.get("/ready")]
    assert [(each.status_code, each.json()) for each in replies] == [
        (503, {"error": "7.sst is damaged."})
    ] * 2
    is_damaged = False
    wait_until(lambda: client.get("/ready").json() == READY, seconds=30)
    assert client.post("/score", json={"ads": ["bad"]}).status_code == 200


def test_the_openapi_document_describes_real_requests_and_replies(server, page):
    _, document = server.send("/openapi.json")
    assert OpenAPI.model_validate(document).paths.keys() == {"/score", "/health", "/ready"}
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document))) == schemas.keys()
    request = page | {"ads": [{"ad_id": 7, "bid": 1}], "features": True, "explain": True, "age": 30}
    reply = server.score(**request)
    assert request.keys() < schemas["ScoreRequest"]["properties"].keys()
    assert reply.keys() == schemas["Scores"]["properties"].keys()
    assert reply["ads"][0].keys() == schemas["ScoredAd"]["properties"].keys()


def test_with_no_token_only_loopback_names_are_answered(server):
    assert server.send("/score", {"ads": []}, Host="shop.example")[0] == 403
    for host in ("localhost:1", "[::1]:1"):
        assert server.send("/score", {"ads": []}, Host=host)[0] == 200


def test_a_token_guards_scoring_and_readiness_follows_the_model(trained, tmp_path):
    folder = shutil.copytree(trained.folder, tmp_path / "copy")
    (folder / "state/models").rename(tmp_path / "models")
    with serving(folder, "--workers", "2", token="sesame") as client:

        def status(**headers):
            return client.send("/score", {"ads": ["a"]}, **headers)[0]

        assert client.send("/health")[0] == 200
        assert client.send("/ready")[0] == status(Authorization="Bearer sesame") == 503
        wrong = [status(Authorization=text) for text in ("Bearer x", "sesame", "Bearer \xe9")]
        assert [status(), *wrong] == [401] * 4
        (tmp_path / "models").rename(folder / "state/models")
        wait_until(lambda: client.send("/ready") == (200, READY))
        wait_until(lambda: status(Authorization="bearer sesame", Host="shop.example") == 200)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "shop.example"])
def test_serving_off_loopback_with_no_token_is_refused(trained, host, monkeypatch):
    """Nothing can be bound here, even if the check were to fail."""
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to bind"))
    monkeypatch.setenv(TOKEN_VARIABLE, " ")
    result = CliRunner().invoke(app, ["-C", str(trained.folder), "serve", "--host", host])
    assert isinstance(result.exception, ClickloomError) and "token" in str(result.exception)
    assert "sesame" not in repr(ServeOptions(host, token="sesame"))


def test_a_busy_port_or_an_empty_token_file_is_a_clear_error(server, trained, tmp_path):
    (tmp_path / "token").write_text("\n")
    for options, message in (
        ((), "Cannot listen"),
        (("--token-file", tmp_path / "token"), "empty"),
    ):
        result = clickloom(trained.folder, "serve", "--port", server.port, *options, check=False)
        assert result.returncode == 1 and message in result.stderr
