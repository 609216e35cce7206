"""Retraining on a schedule. One thread does each thing in turn, so runs cannot overlap."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from threading import Event

from croniter import croniter

from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError
from clickloom_models.units import Duration
from clickloom_workers.training.job import train
from clickloom_workers.training.result import TrainResult
from clickloom_workers.training.scoring import score_live

Schedule = Callable[[float], float]  # from a Unix time to that of the next run after it
_NAP_S = 60.0  # the wall clock may jump, so it is read again this often
_CRON_FIELDS = 'Give minute, hour, day, month and weekday, such as "0 3 * * *".'
_log = logging.getLogger(__name__)


def every(interval: str) -> Schedule:
    """Runs at multiples of the interval from now."""
    try:
        seconds, origin = Duration(interval).us / 1e6, time.time()
    except ValueError as error:
        raise ClickloomError(f"--every is not valid: {error}.") from error
    if seconds < 1:
        raise ClickloomError(f'--every is {interval!r}. Give a second or more, such as "1h".')
    return lambda now: now + seconds - (now - origin) % seconds


def cron(expression: str) -> Schedule:
    """Runs at the times that a five-field cron expression gives, in UTC."""
    if (count := len(expression.split())) > 5:
        raise ClickloomError(
            f"--cron is {expression!r}, which is ambiguous: schedulers disagree on what {count} "
            f"fields mean. {_CRON_FIELDS}"
        )

    def following(now: float) -> float:
        return float(croniter(expression, datetime.fromtimestamp(now, UTC)).get_next(float))

    try:
        following(time.time())
    except ValueError as error:
        raise ClickloomError(
            f"--cron is {expression!r}, which names no time ({error}). {_CRON_FIELDS}"
        ) from error
    return following


def run_schedule(
    project: Project,
    schedule: Schedule,
    stop: Event,
    *,
    at_once: bool,
    on_result: Callable[[TrainResult], None] = lambda result: None,
) -> None:
    """Train until `stop` is set, and score the live model between runs.

    Times that pass during a run are skipped. A run that fails is logged, and the next still runs.
    """
    score_s = project.settings.train.score_every.us / 1e6 or float("inf")
    train_at = time.time() if at_once else schedule(time.time())
    score_at = time.time() + score_s
    while not stop.wait(max(min(min(train_at, score_at) - time.time(), _NAP_S), 0)):
        if time.time() >= train_at:
            if result := _attempt("Training", train, project):
                on_result(result)
            train_at = schedule(time.time())
        elif time.time() >= score_at:
            _attempt("Scoring the live model", score_live, project)
            score_at = time.time() + score_s


def _attempt[Result](
    name: str, job: Callable[[Project], Result], project: Project
) -> Result | None:
    try:
        return job(project)
    except Exception as error:
        is_foreseen = isinstance(error, ClickloomError | OSError)
        _log.error("%s failed, and will be tried again: %s", name, error, exc_info=not is_foreseen)
        return None
