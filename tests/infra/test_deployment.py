import json
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from clickloom_featurestore.settings.loading import make_settings
from clickloom_models.units import Size
from clickloom_workers.cli.main import app
from tests.conftest import clickloom

INFRA = Path(__file__).parents[2] / "infra"
COMPOSE = yaml.safe_load((INFRA / "compose.yaml").read_text())
OBJECTS = {
    each["kind"]: each
    for path in sorted(INFRA.glob("kubernetes/*.yaml"))
    for each in yaml.safe_load_all(path.read_text())
}
PODS = [OBJECTS[kind]["spec"]["template"]["spec"] for kind in ("StatefulSet", "Deployment")]


def probes():
    found = (box.get("readinessProbe", {}) for box in PODS[0]["containers"])
    return [probe["exec"]["command"] for probe in found if "exec" in probe]


def command_lines():
    dockerfile = (INFRA / "Dockerfile").read_text()
    boxes = [box for pod in PODS for box in pod["containers"] + pod.get("initContainers", [])]
    lines = [each.get("command", [""]) for each in (*COMPOSE["services"].values(), *boxes)]
    lines += probes()
    lines.append(json.loads(re.search("^CMD (.*)", dockerfile, re.MULTILINE)[1]))
    lines.append(shlex.split(re.search(r"clickloom demo[^\\]*", dockerfile)[0]))
    return [line[1:] for line in lines if line[0] == "clickloom"]


@pytest.mark.parametrize("line", command_lines(), ids=" ".join)
def test_command_line_parses(line):
    command = app.commands[line[0]]
    assert command.make_context(line[0], line[1:]).args == []


@pytest.mark.parametrize("kind", OBJECTS)
def test_manifest_fits_the_kubernetes_schema(kind):
    assert kubernetes_validate.validate(OBJECTS[kind], "1.32", strict=True)


def test_readiness_probe_refuses_an_empty_replica(make_project):
    (probe,) = probes()
    result = clickloom(make_project().folder, *probe[1:], check=False)
    assert result.returncode == 1 and result.stdout.startswith("Not ready")


def test_shared_memory_holds_the_tables():
    settings = make_settings(tomllib.loads(OBJECTS["ConfigMap"]["data"]["clickloom.toml"]))
    limit = PODS[0]["volumes"][1]["emptyDir"]["sizeLimit"] + "B"
    gibibytes = re.search(r"size=(\d+)g", COMPOSE["volumes"]["tables"]["driver_opts"]["o"])[1]
    room = min(Size(limit).bytes, int(gibibytes) << 30)
    assert settings.counters.memory.bytes + settings.join.memory.bytes < room


def test_compose_publishes_on_loopback_only():
    ports = [port for each in COMPOSE["services"].values() for port in each.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")
def test_compose_accepts_the_file():
    subprocess.run(["docker-compose", "-f", INFRA / "compose.yaml", "config", "-q"], check=True)
