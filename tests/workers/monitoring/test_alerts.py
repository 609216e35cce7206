import json
import re
import subprocess
import time
from pathlib import Path

import yaml
from prometheus_client import generate_latest

from clickloom_workers.monitoring.endpoint import exporting
from clickloom_workers.monitoring.heartbeat import Heartbeat, TableUse, write_heartbeat
from clickloom_workers.monitoring.heartbeat_writer import open_heartbeat_writer
from clickloom_workers.monitoring.requests import collecting_requests, timed
from tests.infra.topics import kafka_settings
from tests.workers.monitoring.projects import program
from tests.workers.monitoring.scraping import fetch, parsed
from tests.workers.training.conftest import copied

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "infra" / "prometheus"
RULES = [
    rule
    for group in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]
]


def promtool(*arguments, text=None):
    command = [program("promtool"), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_configuration_and_every_alert_has_a_case():
    promtool("check", "config", FOLDER / "prometheus.yml")
    promtool("test", "rules", FOLDER / "alerts_test.yml")
    tested = set(re.findall(r'alertname="(\w+)"', (FOLDER / "alerts_test.yml").read_text()))
    assert tested == {rule["alert"] for rule in RULES if "alert" in rule}


def test_every_metric_and_label_that_a_rule_names_is_exported(broker, healthy, tmp_path):
    project = copied(healthy, tmp_path / "copy", kafka_settings(broker, "unused", "unused"))
    with (
        open_heartbeat_writer(project),
        exporting(project, "worker", "127.0.0.1", 0) as registry,
        collecting_requests(registry, 1),
    ):
        timed(None)
        parts = {"lag": {"clicks": 3}, "tables": {"counters": TableUse(3, 2, 1)}}
        parts |= {"transactions_s": {"clicks": 5.0}, "lost": 0}
        write_heartbeat(project, Heartbeat(time_s=time.time(), state="running", **parts))
        text = generate_latest(registry).decode()
    promtool("check", "metrics", text=text)
    exported, expressions = parsed(text), " ".join(rule["expr"] for rule in RULES)
    named = re.findall(r'(clickloom_\w+)(?:{(\w+)=~?"(.*?)"})?', expressions)
    assert len(named) > 20
    for name, label, values in named:
        for value in values.split("|"):
            pattern = f'{name}{{{label}="{value}"}}' if label else f"{name}({{.*}})?"
            assert any(re.fullmatch(pattern, series) for series in exported), pattern
    assert set(re.findall(r"clickloom:[\w:]+", expressions)) <= {r.get("record") for r in RULES}


def test_cut_click_stream_fires_its_alert_and_a_whole_one_does_not(healthy, cut, tmp_path, caplog):
    def case(project, firing):
        caplog.set_level("INFO", "clickloom")
        with exporting(project, "worker", "127.0.0.1", 0):
            scraped = parsed(fetch(caplog.records[-1].fields["url"]).read().decode())
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "5m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
        }
        series = [{"series": name, "values": f"{value:f}x5"} for name, value in scraped.items()]
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    cases = [case(healthy, []), case(cut, ["ClickloomClickStreamDown"])]
    path = tmp_path / "scraped.yml"
    path.write_text(json.dumps({"rule_files": [str(FOLDER / "alerts.yml")], "tests": cases}))
    promtool("test", "rules", path)
