"""The training checkpoint, which lets a run replay only the newest part of the log.

    checkpoint.json   the moment, a digest of the log before it, and the files of rows
    cells/            the counters as of that moment
    *.npz             sampled rows from before it

It is disposable: a sample drawn with it equals one drawn without. A late row, a late click and a
rewritten log all change the digest, and the next run starts over. It is changed only as a copy in
scratch space, which then takes its place. Callers hold the trainer's lock.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.features.history import History, Replay
from clickloom_featurestore.features.selection import Selection
from clickloom_featurestore.log.reader import END_OF_TIME_US, Log
from clickloom_featurestore.log.tables import CLICKS, IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.atomic_files import decode_record, encode_record, sync
from clickloom_featurestore.storage.disk import clone_entries
from clickloom_models.errors import ClickloomError
from clickloom_workers.runtime.progress import OnProgress, ignore_progress
from clickloom_workers.training.sample import Plan, Sample, replay_rows

FORMAT = 1
_HEADROOM = 2  # rows are kept at this multiple of the rate, so traffic may halve
_log = logging.getLogger(__name__)


class _Stride(msgspec.Struct, frozen=True):
    """The rows sampled during one advance of the checkpoint, labelled or not."""

    start_us: int
    stop_us: int
    rates: tuple[float, ...]
    files: tuple[str, ...]


class _Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    fingerprint: dict[str, Any] = {}
    time_us: int = -END_OF_TIME_US
    digest: int = 0
    file_digests: dict[str, int] = {}  # of log files that lie wholly before the moment
    strides: tuple[_Stride, ...] = ()

    def strides_for(self, plan: Plan) -> tuple[_Stride, ...]:
        return tuple(stride for stride in self.strides if stride.stop_us > plan.start_us)

    def holds(self, plan: Plan) -> bool:
        reaches_back = not self.strides or self.strides[0].start_us <= plan.start_us
        needed = self.strides_for(plan)
        return reaches_back and all(np.greater_equal(s.rates, plan.rates).all() for s in needed)


def checkpoint_folder(project: Project) -> Path:
    return project.state / "training" / "checkpoint"


def discard_checkpoint(project: Project) -> None:
    with project.scratch() as trash, suppress(FileNotFoundError):
        checkpoint_folder(project).rename(trash / "old")


def draw_window(history: History, plan: Plan, on_progress: OnProgress) -> Sample:
    """The plan's rows, as a replay of the whole log gives them. It moves the checkpoint if due."""

    def draw(saved: _Checkpoint) -> Sample:
        saved = _moved(history, saved if saved.holds(plan) else _Checkpoint(), plan, on_progress)
        files = (file for stride in saved.strides_for(plan) for file in stride.files)
        kept = (plan.thin(_load(history.project, file)) for file in files)
        rest = _rows_after(history, saved, plan, on_progress)
        return Sample.joined(history.project.settings, chain(kept, rest))

    return _from_checkpoint(history, draw)


def draw_newest(history: History, plan: Plan) -> Sample:
    """Those of the plan's rows that come after the checkpoint."""

    def draw(saved: _Checkpoint) -> Sample:
        rows = _rows_after(history, saved, plan, ignore_progress)
        return Sample.joined(history.project.settings, rows)

    return _from_checkpoint(history, draw)


def _from_checkpoint(history: History, draw: Callable[[_Checkpoint], Sample]) -> Sample:
    project = history.project
    if (folder := checkpoint_folder(project)).exists():
        try:
            path = folder / "checkpoint.json"
            saved = decode_record(path.read_bytes(), _Checkpoint, FORMAT, path, "")
            digest, _ = _digest(history.log, saved.time_us, saved.file_digests)
            if (saved.fingerprint, saved.digest) == (_fingerprint(project), digest):
                return draw(saved)
            cause = "the settings, or the log before it, have changed"
        except Exception as error:  # RocksDB and zipfile raise no narrower class
            cause = str(error)
        _log.warning("Replaying the whole log, without the checkpoint: %s", cause)
        discard_checkpoint(project)
    return draw(_Checkpoint())


def _fingerprint(project: Project) -> dict[str, Any]:
    settings = project.settings
    return settings.fingerprint() | {
        "format": [FORMAT, version("clickloom"), project.manifest().format],
        "features": list(Selection.of(settings).names),
        "counters.prior_clicks": settings.counters.prior_clicks,
    }


def _digest(log: Log, time_us: int, known: dict[str, int]) -> tuple[int, dict[str, int]]:
    """The sum of the hashes of the rows before a moment, and that of each file wholly before it.

    A sum does not change when files are merged. Files in `known` are not read again.
    """
    total, whole = 0, {}
    for table in (IMPRESSIONS, CLICKS):
        for segment in log.manifest.table(table).segments:
            if segment.min_us >= time_us:
                continue
            if (digest := known.get(segment.file)) is None:
                rows = log.scan(table, [segment]).filter(pl.col("time_us") < time_us).collect()
                digest = int(rows.hash_rows(seed=0).to_numpy().sum())
            if segment.max_us < time_us:
                whole[segment.file] = digest
            total += digest
    return total % 2**64, whole


def _moved(
    history: History, saved: _Checkpoint, plan: Plan, on_progress: OnProgress
) -> _Checkpoint:
    project, folder = history.project, checkpoint_folder(history.project)
    time_us = plan.stop_us - project.settings.train.checkpoint_lag.us
    passed = history.log.between(IMPRESSIONS, saved.time_us, time_us).select(pl.len()).collect()
    if passed.item() < project.settings.train.checkpoint_rows:
        return saved
    rates = tuple(min(_HEADROOM * rate, 1.0) for rate in plan.rates)
    wider = replace(plan, stop_us=time_us, unlabelled=(), rates=rates)
    with project.scratch() as scratch:
        (draft := scratch / "draft").mkdir()
        with _resumed(history, saved, draft, keep=True) as replay:
            files = []
            for part in replay_rows(history, replay, wider, on_progress):
                files.append(f"{replay.now_us}.npz")
                np.savez(draft / files[-1], *part.arrays())
        earlier = saved.strides_for(plan)
        for file in (file for stride in earlier for file in stride.files):
            os.link(folder / file, draft / file)
        stride = _Stride(max(saved.time_us, plan.start_us), time_us, rates, tuple(files))
        digest, file_digests = _digest(history.log, time_us, saved.file_digests)
        moved = _Checkpoint(
            fingerprint=_fingerprint(project),
            time_us=time_us,
            digest=digest,
            file_digests=file_digests,
            strides=(*earlier, stride),
        )
        (draft / "checkpoint.json").write_bytes(encode_record(moved))
        for path in (*draft.rglob("*"), draft):
            sync(path)
        discard_checkpoint(project)
        folder.parent.mkdir(exist_ok=True)
        draft.rename(folder)
    return moved


def _rows_after(
    history: History, saved: _Checkpoint, plan: Plan, on_progress: OnProgress
) -> Iterator[Sample]:
    with (
        history.project.scratch() as scratch,
        _resumed(history, saved, scratch, keep=False) as replay,
    ):
        yield from replay_rows(history, replay, plan, on_progress)


@contextmanager
def _resumed(history: History, saved: _Checkpoint, draft: Path, *, keep: bool) -> Iterator[Replay]:
    project = history.project
    if saved.strides:
        clone_entries(checkpoint_folder(project) / "cells", draft / "cells")
    with history.resume(CounterLayout.of(project.settings), draft / "cells", keep=keep) as replay:
        if replay.now_us != saved.time_us:
            raise ClickloomError("its counters are missing")
        yield replay


def _load(project: Project, file: str) -> Sample:
    with np.load(checkpoint_folder(project) / file) as arrays:
        return Sample.of_arrays(project.settings, list(arrays.values()))
