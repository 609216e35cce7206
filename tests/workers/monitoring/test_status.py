import json
import subprocess
import time
from datetime import UTC, datetime

import polars as pl
import pytest
from msgspec.structs import replace

from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.log.manifest import EventCounts
from clickloom_featurestore.storage.locks import exclusive
from clickloom_workers.jobs.status import status
from clickloom_workers.monitoring.checks import run_checks
from clickloom_workers.monitoring.heartbeat import LOCK, Heartbeat, write_heartbeat
from clickloom_workers.monitoring.vitals import read_vitals
from clickloom_workers.training.health import Run, record
from tests.conftest import COMMAND, clickloom
from tests.workers.monitoring.projects import QUERY, TITLE
from tests.workers.training.conftest import copied, feed


def unwell(checks):
    found = (check for check in checks if check.level in ("warning", "problem"))
    return {check.part: check.level for check in found if check.part != "disk"}


def test_empty_and_healthy_projects_are_well(make_project, healthy):
    assert unwell(status(make_project())["checks"]) == unwell(status(healthy)["checks"]) == {}


def test_cut_click_stream_is_the_headline(cut):
    printed = clickloom(cut.folder, "status").stdout
    assert printed.startswith("Needs attention: clicks\n") and "died or collapsed" in printed
    assert f"{cut.manifest().event_counts.impressions:,}" in printed


def test_check_exits_1_on_a_problem_and_0_on_a_warning(healthy, cut, tmp_path):
    warned = copied(healthy, tmp_path / "copy")
    write_heartbeat(warned, Heartbeat(time_s=0, state="stopped"))
    results = [clickloom(each.folder, "status", "--check", check=False) for each in (warned, cut)]
    assert [each.returncode for each in results] == [0, 1]
    assert [each.stdout.split(":")[0] for each in results] == ["Worth a look", "Needs attention"]


def test_dead_click_stream_leaves_a_replica_ready(cut, tmp_path):
    project = copied(cut, tmp_path / "copy")
    write_heartbeat(project, Heartbeat(time_s=time.time(), state="running", has_caught_up=True))
    with exclusive(project.state / LOCK):
        assert clickloom(project.folder, "status", "--ready").stdout == "Ready.\n"
    died = clickloom(project.folder, "status", "--ready", "--json", check=False)
    assert (died.returncode, json.loads(died.stdout)["ready"]) == (1, False)


def test_busy_log_that_ends_before_its_last_clicks_is_no_outage(make_project):
    def ingested(last_clicked_s):
        """A hundred impressions a second, up to three seconds into a minute."""
        times_s = 1772359200 + pl.int_range(24_300, eager=True) / 100
        rows = pl.DataFrame({"timestamp": times_s}).with_row_index("impression_id")
        shown = rows.with_columns(type=pl.lit("impression"), ad_id=pl.lit("a"), position=1)
        clicks = rows.head(100 * last_clicked_s).gather_every(4).with_columns(type=pl.lit("click"))
        feed(project := make_project(), pl.concat([shown, clicks], how="diagonal"))
        assert read_labels(project).outage
        return unwell(status(project)["checks"])

    assert "clicks" not in ingested(240) and ingested(120)["clicks"] == "problem"


@pytest.mark.parametrize(
    ("beat", "age_s", "expected"),
    [
        ({"lag": {"a": 900}}, 5, {}),
        ({"lag": {"a": 900}}, 900, {"worker": "warning", "events": "warning"}),
        ({"lag": {"a": 0}}, 900, {"events": "warning"}),
        ({"brokers_answer": False}, 5, {"worker": "problem"}),
        ({"transactions_s": {"a": 30}}, 5, {}),
        ({"transactions_s": {"a": 700}}, 5, {"worker": "problem"}),
        ({"lost": 3}, 5, {"worker": "problem"}),
        ({"state": "stalled"}, 5, {"worker": "problem"}),
        ({"recent": EventCounts(impressions=900, rejected=20)}, 5, {"events": "warning"}),
        ({"recent": EventCounts(clicks=60, orphan_clicks=20)}, 5, {"clicks": "warning"}),
    ],
)
def test_running_worker_is_judged_on_its_present(healthy, beat, age_s, expected):
    vitals = read_vitals(healthy)
    worker = Heartbeat(**{"time_s": vitals.now_s, "state": "running"} | beat)
    newest_us = int((vitals.now_s - age_s) * 1e6)
    vitals = replace(vitals, worker=worker, newest_us=newest_us, last_read_us=newest_us)
    assert unwell(run_checks(vitals)) == expected


@pytest.mark.parametrize("change", [{"calibration": 0.7}, {"normalized_entropy": 1.01}])
def test_bad_live_score_is_a_problem(healthy, change):
    vitals = read_vitals(healthy)
    vitals = replace(vitals, quality=replace(vitals.quality, **change))
    assert unwell(run_checks(vitals)) == {"quality": "problem"}


@pytest.mark.parametrize("file", ["index.json", "1/card.json", "1/model.npz"])
def test_damaged_registry_is_a_problem_and_the_counts_still_show(healthy, tmp_path, file):
    project = copied(healthy, tmp_path / "copy")
    content = (project.models / file).read_bytes()
    (project.models / file).write_bytes(content[:20] + bytes(200) + content[220:])
    found = status(project)
    assert unwell(found["checks"])["state"] == "problem" and found["impressions"] > 0


def test_watch_shows_a_change_and_stops_cleanly(healthy, tmp_path):
    project = copied(healthy, tmp_path / "copy")
    command = [*COMMAND, "-C", project.folder, "status", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            before = json.loads(process.stdout.readline())
            record(project, Run(finished=datetime.now(UTC), seconds=1, error="out of memory"))
            after = [json.loads(process.stdout.readline()) for _ in range(2)][-1]
        finally:
            process.terminate()
    assert before["health"] != after["health"] == "problem" and process.returncode == 0


def test_terminal_escapes_show_as_text(healthy, tmp_path):
    project = copied(healthy, tmp_path / "copy")
    record(project, Run(finished=datetime.now(UTC), seconds=1, error=QUERY + TITLE))
    results = [
        clickloom(project.folder, "status"),
        clickloom(project.folder, "lookup", "--query", QUERY, "--ad-id", "odd", "--explain"),
        clickloom(project.folder, "neighbors", QUERY, "--count", 10_000),
        clickloom(project.folder, "neighbors", "\x1b[99999q", check=False),
    ]
    printed = [result.stdout + result.stderr for result in results]
    assert all(text.replace("\n", "").isprintable() for text in printed)
    assert "\\x1b[2j [red]zebra" in printed[0] and "\\x1b[99999q" in printed[3]
    assert "query_ad_coec" in printed[1] and "onerror" in printed[2]
