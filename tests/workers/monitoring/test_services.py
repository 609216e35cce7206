"""The metrics and logs of real processes."""

import json
import logging
import socket
import subprocess
import sys
import time
from threading import Event
from urllib.error import HTTPError

import pytest

from clickloom_models.errors import ClickloomError
from clickloom_workers.cluster.children import Children
from clickloom_workers.jobs.status import status
from clickloom_workers.jobs.worker import run_worker
from clickloom_workers.runtime.logs import configure_logs, log_event
from tests.conftest import clickloom, wait_until
from tests.infra.topics import kafka_settings, produce_lines
from tests.workers.monitoring.scraping import fetch, running
from tests.workers.training.conftest import copied

COUNTED = 'clickloom_events_total{outcome="impressions"}'


def impressions(topic, numbers):
    fields = {"type": "impression", "timestamp": 1772359200, "ad_id": "a", "position": 1}
    return [(topic, json.dumps(fields | {"impression_id": number})) for number in numbers]


def test_worker_reports_its_counts_its_death_and_its_recovery(broker, make_project):
    topic = broker.create_topic(2)
    project = make_project(kafka_settings(broker, topic, topic))
    produce_lines(broker, [*impressions(topic, range(30)), (topic, "{broken")])
    with running(project, "worker") as worker:
        assert worker.event("exporting")["url"].startswith("http://127.0.0.1:")
        worker.event("started")
        worker.await_metric('clickloom_table_lookups_total{table="counters"}', lambda n: n >= 30)
        found = worker.scrape()
        assert (found[COUNTED], found['clickloom_events_total{outcome="rejected"}']) == (30, 1)
        assert found["clickloom_newest_event_timestamp_seconds"] == 1772359200
        assert status(project)["worker"].state == "running"
        worker.process.kill()
    assert (status(project)["worker"].state, status(project)["health"]) == ("died", "problem")
    with running(project, "worker") as worker:
        assert worker.event("recovered")["impressions"] == 30
    assert worker.event("stopped")["impressions"] == 0
    assert status(project)["worker"].state == "stopped"


def test_replica_that_no_joiner_feeds_reports_the_lag_of_the_input(broker, make_project):
    topic = broker.create_topic(1)
    project = make_project(kafka_settings(broker, topic, topic) | {"cluster.name": topic})
    produce_lines(broker, impressions(topic, range(5)))
    run_worker(project, Event(), until_caught_up=True)
    produce_lines(broker, impressions(topic, range(5, 12)))
    with running(project, "worker", "--cluster", "--role", "store") as replica:
        replica.await_metric(f'clickloom_lag_messages{{topic="{topic}"}}', lambda lag: lag == 7)
        assert replica.scrape()[COUNTED] == 5
    replica.event("stopped")


def test_replica_is_ready_only_once_it_has_caught_up(broker, make_project):
    def probe():
        result = clickloom(project.folder, "status", "--ready", check=False)
        assert result.returncode == result.stdout.startswith("Not ready"), result.stderr
        return result.stdout

    topic = broker.create_topic(1)
    settings = kafka_settings(broker, topic, topic) | {"cluster.name": topic}
    project, lag = make_project(settings), f'clickloom_lag_messages{{topic="{topic}"}}'
    assert "No worker" in probe()
    with running(project, "worker", "--cluster", "--role", "store") as replica:
        replica.event("started")
        assert "No impressions" in probe()
        produce_lines(broker, impressions(topic, range(5)))
        with running(make_project(settings), "worker", "--cluster", "--role", "join"):
            wait_until(lambda: probe() == "Ready.\n", every_s=1)
        produce_lines(broker, impressions(topic, range(5, 12)))
        replica.await_metric(lag, lambda messages: messages == 7)
        assert probe() == "Ready.\n"  # or a slow join would take every replica out of service
    assert "stopped" in probe()
    with running(project, "worker", "--cluster", "--role", "store") as replica:
        replica.await_metric(lag, lambda messages: messages == 7)
        assert "not caught up" in probe()


def test_trainer_logs_and_exports_a_refusal(cut, tmp_path):
    with running(copied(cut, tmp_path / "copy"), "train", "--every", "1h") as trainer:
        refusal, found = trainer.event("unfit"), trainer.scrape()
    assert refusal["level"] == "warning" and "click stream has died" in refusal["reason"]
    assert found['clickloom_training_outcome{outcome="unfit"}'] == 1
    assert found["clickloom_model_version"] == 1 and 0.5 < found["clickloom_live_auc"] < 1
    trainer.event("stopped")


@pytest.mark.parametrize("processes", ["1", "2"])
def test_server_exports_the_datas_age_and_its_requests_by_status(healthy, tmp_path, processes):
    project = copied(healthy, tmp_path / "copy")
    with running(project, "serve", "--port", "0", "--workers", processes) as server:
        url = server.event("started")["url"]
        fetch(f"{url}/health").close()
        for _ in range(12):
            fetch(f"{url}/score", b'{"query": "watch", "ads": ["a1"]}').close()
        with pytest.raises(HTTPError):
            fetch(f"{url}/score", b"{")
        found = server.scrape()
    age_s = time.time() - project.manifest().newest_us / 1e6
    assert found["clickloom_data_age_seconds"] == pytest.approx(age_s, abs=60)
    name = "clickloom_score_request_seconds_count"
    assert [found[f'{name}{{status="{code}"}}'] for code in (200, 400, 503)] == [12, 1, 0]
    assert {entry["level"] for entry in server.entries} == {"info"}
    server.event("stopped")


def test_port_in_use_is_one_json_line_with_the_remedy(make_project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = clickloom(make_project().folder, "worker", "--metrics-port", port, check=False)
    entry = json.loads(result.stderr)
    assert (result.returncode, entry["event"], entry["level"]) == (1, "failed", "error")
    assert "--metrics-port" in entry["message"]


def test_child_process_logs_its_crash_as_json(capfd):
    stop = Event()
    with pytest.raises(ClickloomError), Children(1, stop, divmod, 0):
        wait_until(stop.is_set)
    assert "TypeError" in json.loads(capfd.readouterr().err)["traceback"]


def test_crash_in_native_code_leaves_the_stacks_in_the_log():
    script = (
        "import os, resource; from clickloom_workers.runtime.logs import configure_logs;"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); configure_logs(); os.abort()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Fatal Python error: Aborted" in result.stderr


def test_log_on_a_terminal_is_a_line_with_escapes_as_text(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logs()
    logging.captureWarnings(False)
    log_event("started", "Reading \x1b[2J", topic="clicks")
    assert capsys.readouterr().err.endswith(" INFO    Reading \\x1b[2J\n")
