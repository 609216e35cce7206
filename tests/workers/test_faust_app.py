import json
import signal
import subprocess
import sys
import uuid
from importlib.util import find_spec

import pytest

from tests.conftest import wait_until
from tests.infra.topics import kafka_settings, produce_lines
from tests.reference import Reference
from tests.verify import assert_counters_match, assert_log_matches

pytestmark = pytest.mark.skipif(not find_spec("faust"), reason="the faust extra is not installed")

APP = """
import pathlib
import faust
from clickloom_workers.faust_app import mount

app = faust.App({name!r}, broker="kafka://{servers}", web_bind="127.0.0.1", topic_partitions=1)

@app.agent(app.topic({topic!r}, value_serializer="raw"))
async def own_agent(stream):
    async for _ in stream:
        pathlib.Path("agent-ran").touch()

mount(app, ".", every="5s")
app.main()
"""


@pytest.fixture
def start_app(broker):
    processes = []

    def start(project, own_topic):
        values = {"name": uuid.uuid4().hex, "servers": broker.bootstrap_servers, "topic": own_topic}
        (project.folder / "app.py").write_text(APP.format(**values))
        with (project.folder / "app.log").open("w") as log:
            command = [sys.executable, "app.py", "worker", "-l", "info", "--without-web"]
            processes.append(subprocess.Popen(command, cwd=project.folder, stdout=log, stderr=log))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def test_killed_app_resumes_counts_once_and_retrains(
    broker, make_project, market_events, start_app
):
    topic, own_topic = broker.create_topic(1), broker.create_topic(1)
    project = make_project(kafka_settings(broker, topic, topic))
    lines = [(topic, json.dumps(event)) for event in market_events]
    produce_lines(broker, [(own_topic, "x"), *lines[:4000]])
    app = start_app(project, own_topic)
    wait_until(lambda: project.manifest().event_counts.impressions or app.poll() is not None)
    assert app.poll() is None, (project.folder / "app.log").read_text()
    produce_lines(broker, lines[4000:8000])
    app.kill()
    app.wait()
    produce_lines(broker, lines[8000:])
    app, reference = start_app(project, own_topic), Reference(market_events, project.settings)
    counts = len(reference.impressions), sum("click_us" in row for row in reference.impressions)
    wait_until(lambda: ((t := project.manifest().event_counts).impressions, t.clicks) == counts)
    wait_until((project.folder / "agent-ran").exists)
    wait_until(lambda: "clickloom training:" in (project.folder / "app.log").read_text())
    app.send_signal(signal.SIGTERM)
    assert app.wait(60) == 0
    assert_log_matches(project, reference)
    assert_counters_match(project, reference)


def test_failure_of_the_pipeline_crashes_the_app(broker, make_project, start_app):
    project = make_project()
    assert start_app(project, broker.create_topic(1)).wait(90) != 0
    assert "No broker is set" in (project.folder / "app.log").read_text()


def mounted(project, arguments="", before="", options="", after=""):
    """Prints where the web server would listen. Nothing is started."""
    script = (
        "import faust; from clickloom_workers.faust_app import mount\n"
        f"app = faust.App('ads', broker='kafka://127.0.0.1:1', {arguments}); {before}\n"
        f"mount(app, '.', {options}); {after}\n"
        "app.finalize(); print(app.conf.web_bind)"
    )
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=project.folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("given", "address"),
    [
        ({}, "127.0.0.1"),
        ({"before": "app.conf"}, "127.0.0.1"),
        ({"arguments": "web_bind='0.0.0.0'"}, "0.0.0.0"),
        ({"after": "app.config_from_object({'web_bind': '0.0.0.0'})"}, "0.0.0.0"),
        ({"after": "app.conf.web_bind = '0.0.0.0'"}, "0.0.0.0"),  # as --web-bind
    ],
)
def test_web_server_is_set_to_loopback_unless_told_otherwise(make_project, given, address):
    result = mounted(make_project(), **given)
    assert result.stdout.strip() == address and "AlreadyConfigured" not in result.stderr


@pytest.mark.parametrize("options", ["every='1M'", "every=60", "cron='0 0 3 * * *'"])
def test_ambiguous_schedule_is_refused(make_project, options):
    assert "ambiguous" in mounted(make_project(), options=options).stderr
