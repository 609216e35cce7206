import json
import re
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from clickloom_featurestore.settings.loading import load_settings, make_settings
from clickloom_workers.cli.output import printable
from clickloom_workers.jobs.init import commented_settings
from tests.conftest import clickloom, new_project


def answer(folder, *arguments):
    return json.loads(clickloom(folder, *arguments, "--json").stdout)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    parent = tmp_path_factory.mktemp("demo")
    printed = clickloom(parent, "demo", "made", "--impressions", 30_000).stdout
    return (parent / "made").rename(parent / "moved"), printed


def test_demo_prints_a_ranked_page_and_commands_that_work(demo):
    folder, printed = demo
    assert "P(click)" in printed and "AUC 0." in printed
    commands = printed.split("Try next:\n")[1].splitlines()
    assert len(commands) >= 3
    for command in commands:
        words = shlex.split(command)[3:]
        assert clickloom(
            folder, *(folder / w if "." in w and " " not in w else w for w in words)
        ).stdout


def test_export_lookup_and_status_agree(demo, tmp_path):
    folder, _ = demo
    assert answer(folder, "export", "--predict", "-o", tmp_path / "rows.parquet")["rows"] == 30_000
    rows, status = pl.read_parquet(tmp_path / "rows.parquet"), answer(folder, "status")
    assert rows.schema["timestamp"] == pl.Datetime("us", "UTC") and rows["timestamp"].is_sorted()
    assert (len(rows), rows["clicked"].sum()) == (status["impressions"], status["clicks"])
    assert rows["click_probability"].is_between(0, 1, closed="none").all()
    last = rows.row(-1, named=True)
    found = answer(
        folder, "lookup", "--query", last["query"], "--ad-id", last["ad_id"], "--explain"
    )
    assert set(found["features"]) <= set(rows.columns)
    assert found["features"]["ad_impressions"] > (last["ad_impressions"] or 0)
    assert found["model_version"] == status["model_version"] == 1
    assert found["explanation"]


def test_demo_refuses_a_real_project(tmp_path):
    new_project(tmp_path)
    assert "not a demo" in clickloom(tmp_path, "demo", ".", check=False).stderr


def test_state_built_under_other_settings_is_refused(demo):
    changed = {"CLICKLOOM_COUNTERS__HALF_LIFE": "1d"}
    result = clickloom(demo[0], "lookup", "--ad-id", "a", check=False, environment=changed)
    assert result.returncode == 1 and "counters.half_life" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["ingest", "absent.jsonl"], "absent.jsonl"),
        (["export", "-o", "rows.parquet"], "clickloom ingest"),
        (["export", "--predict", "-o", "rows.parquet"], "clickloom train"),
        (["neighbors", "watch"], "min_count"),
        (["simulate"], "-o FILE"),
    ],
)
def test_mistake_exits_with_a_remedy(make_project, arguments, remedy):
    result = clickloom(make_project().folder, *arguments, check=False)
    assert result.returncode and remedy in result.stderr


def test_folder_that_is_no_project_says_how_to_make_one(tmp_path):
    assert "clickloom init" in clickloom(tmp_path, "status", check=False).stderr


def test_commented_settings_uncommented_are_the_defaults(tmp_path):
    (tmp_path / "clickloom.toml").write_text(
        re.sub(r"(?m)^# ([\w.]+ = )", r"\1", commented_settings())
    )
    assert "\njoin.window = " in (tmp_path / "clickloom.toml").read_text()
    assert load_settings(tmp_path, {}) == make_settings({})


def test_status_loads_no_heavy_library(demo):
    code = "import sys, atexit; from clickloom_workers.cli.main import main;"
    code += "atexit.register(lambda: print(*sys.modules)); main()"
    run = subprocess.run([sys.executable, "-c", code, "-C", demo[0], "status"], capture_output=True)
    assert b"impressions" in run.stdout
    assert not {b"numpy", b"numba", b"polars", b"feast", b"pydantic"} & set(run.stdout.split())


def test_terminal_escapes_are_shown_as_text():
    assert printable("caf\u00e9 \x1b[2J\x9b\r") == "caf\u00e9 \\x1b[2J\\x9b\\r"


def test_other_users_cannot_read_a_new_project_or_its_backup(demo, tmp_path):
    folder, _ = demo
    clickloom(folder, "backup", tmp_path / "backup")
    kept = next(filter(Path.is_dir, (tmp_path / "backup").iterdir()))
    for path in (folder / "state", folder / "clickloom.toml", kept):
        assert not path.stat().st_mode & stat.S_IRWXO


def test_version_is_the_newest_in_the_changelog(tmp_path):
    changelog = (Path(__file__).parents[3] / "CHANGELOG.md").read_text()
    assert (
        clickloom(tmp_path, "--version").stdout.split()[-1] == re.findall("## (.*)", changelog)[0]
    )
