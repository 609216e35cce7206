"""The pipeline and the retraining schedule, as a service of a faust-streaming app.

Faust starts and stops them. They keep their own consumer, and their offsets stay in our commit.
"""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.worker import run_worker
from clickloom_workers.training import schedule
from clickloom_workers.training.result import TrainResult

try:
    import faust
except ImportError as error:
    raise ClickloomError(
        f"Faust cannot be imported ({error}). Run: pip install 'clickloom[faust]'"
    ) from error

_log = logging.getLogger(__name__)


def _report(result: TrainResult) -> None:
    level = logging.WARNING if result.exit_code else logging.INFO
    _log.log(level, "clickloom training: %s", result.reason)


def _bind_to_loopback(_app: faust.App, conf: Any, **_: object) -> None:
    """Only Faust's own default is replaced: a "0.0.0.0" that the user gave is another object."""
    setting = type(conf).web_bind
    # Reading `conf.web_bind` would make Faust warn when it is set, here or by --web-bind.
    is_default = getattr(conf, setting.storage_name) is setting.default
    if is_default and not any(name.endswith("WEB_BIND") for name in os.environ):
        conf.web_bind = "127.0.0.1"


def mount(
    app: faust.App,
    folder: str | Path,
    *,
    every: str | None = "1h",
    cron: str | None = None,
    format: str | None = None,
) -> Project:
    """Run the project's worker whenever the app runs, and retrain as `clickloom train` would.

    `cron` takes the place of `every`. With neither, nothing is retrained. Faust's web server has
    no login, so it listens on loopback unless `web_bind` is set.
    """
    project = Project.open(Path(folder))
    jobs: list[Callable[[Event], object]] = [partial(run_worker, project, format=format)]
    if cron or every:
        times = schedule.cron(cron) if cron else schedule.every(every or "")
        jobs.append(
            partial(schedule.run_schedule, project, times, at_once=not cron, on_result=_report)
        )

    app.on_configured.connect(_bind_to_loopback)
    if app.configured:
        _bind_to_loopback(app, app.conf)

    @app.service
    class Clickloom(faust.Service):
        async def on_start(self) -> None:
            self._leave, self._threads = Event(), ThreadPoolExecutor(len(jobs), "clickloom")
            for job in jobs:
                self.add_future(self._watch(job))

        async def on_stop(self) -> None:
            self._leave.set()
            await asyncio.to_thread(self._threads.shutdown)

        async def _watch(self, job: Callable[[Event], object]) -> None:
            try:
                await self.loop.run_in_executor(self._threads, job, self._leave)
            except Exception as error:
                self.log.exception("clickloom failed, so the app stops: %s", error)
                await app.crash(error)
            finally:
                self._leave.set()

    return project
