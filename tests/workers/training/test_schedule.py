import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import pairwise
from threading import Event

import pytest

from clickloom_models.errors import ClickloomError
from clickloom_workers.training import job, schedule
from clickloom_workers.training.health import read_health
from clickloom_workers.training.schedule import cron, every, run_schedule
from tests.conftest import clickloom, wait_until
from tests.workers.training.conftest import copied, days, feed


def test_cron_counts_weekdays_from_sunday_in_utc():
    thursday = datetime(2026, 3, 5, tzinfo=UTC).timestamp()
    assert cron("30 3 * * 0")(thursday) == datetime(2026, 3, 8, 3, 30, tzinfo=UTC).timestamp()


def test_interval_skips_the_times_that_a_long_run_missed():
    now, following = time.time(), every("1h")
    assert following(now + 9000) == pytest.approx(now + 10_800, abs=5)


@pytest.mark.parametrize(
    ("kind", "text"),
    [(every, "soon"), (every, "0s"), (every, "none"), (cron, "daily"), (cron, "0 0 30 2 *")],
)
def test_schedule_that_names_no_time_is_refused(kind, text):
    with pytest.raises(ClickloomError, match=f"--{kind.__name__} is"):
        kind(text)


@pytest.mark.parametrize(
    "option", [("--every", "1M"), ("--every", "60"), ("--cron", "0 0 3 * * *")], ids=" ".join
)
def test_ambiguous_schedule_is_refused(make_project, option):
    with pytest.raises(ClickloomError, match=f"{option[0]} is.*ambiguous"):
        {"--every": every, "--cron": cron}[option[0]](option[1])
    result = clickloom(make_project().folder, "train", *option, check=False)
    assert result.returncode == 1 and "ambiguous" in result.stderr


def test_failed_run_is_recorded_and_the_next_goes_ahead(whole, tmp_path, monkeypatch):
    project, stop, fit = copied(whole, tmp_path / "p"), Event(), job.ClickFitter

    def fail_once(*arguments, **options):
        monkeypatch.setattr(job, "ClickFitter", fit)
        raise MemoryError

    monkeypatch.setattr(job, "ClickFitter", fail_once)
    run_schedule(project, lambda now: now, stop, at_once=True, on_result=lambda _: stop.set())
    failed, passed = read_health(project).runs[-2:]
    assert failed.error == "MemoryError" and passed.result.published


def test_live_model_is_scored_between_runs(whole, tmp_path, monkeypatch):
    project, stop = copied(whole, tmp_path / "p", {"train.score_every": "0.01s"}), Event()
    score = schedule.score_live
    monkeypatch.setattr(schedule, "score_live", lambda project: score(project) and stop.set())
    run_schedule(project, every("1h"), stop, at_once=False)
    health = read_health(project)
    assert len(health.runs) == 1 and health.quality[-1].auc > 0.6


def test_two_trainers_take_turns(early, tmp_path, monkeypatch):
    project, run, spans = copied(early, tmp_path / "p"), job._train, []

    def timed(*arguments):
        started, result = time.monotonic(), run(*arguments)
        spans.append((started, time.monotonic()))
        return result

    monkeypatch.setattr(job, "_train", timed)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(job.train, [project] * 2))
    assert [first[1] <= second[0] for first, second in pairwise(spans)] == [True]


def test_scheduled_trainer_publishes_when_events_come_and_stops_on_sigterm(
    early, events, tmp_path, start
):
    project = copied(early, tmp_path / "p")
    trainer = start(project.folder, "train", "--every", "1s")
    wait_until(lambda: len(read_health(project).runs) > 1)
    feed(project, events.filter(days(3, 8)))
    wait_until(lambda: any(run.result.published for run in read_health(project).runs[1:]))
    trainer.send_signal(signal.SIGTERM)
    assert trainer.wait(60) == 0
    assert json.loads(clickloom(project.folder, "status", "--json").stdout)["model_version"] > 1
