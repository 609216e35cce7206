"""Writing the log with its features, one row an impression."""

from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl

from clickloom_featurestore.concurrency.forks import fork_safe
from clickloom_featurestore.concurrency.prefetch import prefetched
from clickloom_featurestore.features.history import History, open_history
from clickloom_featurestore.features.retrieval import learned_until_us
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.live_model import LiveModel, VersionedModel
from clickloom_featurestore.registry.registry import Registry
from clickloom_featurestore.settings.families import text_fields
from clickloom_featurestore.storage.atomic_files import replacing
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.batch import slices
from clickloom_workers.jobs.export_formats import writer_for
from clickloom_workers.runtime.progress import OnProgress, ignore_progress

_FRAME_BYTES = 64 << 20  # writing gives each row its own copy of the text that it shares


def _frames(history: History, live: VersionedModel | None) -> Iterator[pl.DataFrame]:
    if live:
        card = Registry(history.project.models).card(live.version)
        learned_us = learned_until_us(history, card.data.last_us)
    for impressions, features in history.logged(model=live):
        table = impressions.select(
            pl.col("time_us").cast(pl.Datetime("us", "UTC")).alias("timestamp"),
            "position",
            *text_fields(history.project.settings.attributes),
            clicked=pl.col("click_us").is_not_null(),
        )
        columns = dict(zip(features.names, features.values, strict=True))
        if live:
            sources = live.model.encoder.measures.sources
            for name in (*sources.smoothed, *sources.exposures):
                columns[name] = columns[name].astype(np.float32)  # as the model computes them
            del columns["model_version"]
            columns["in_sample"] = features.times_us <= learned_us
        table = table.hstack([pl.Series(*column, nan_to_null=True) for column in columns.items()])
        yield from slices(table, _FRAME_BYTES)


def export_frames(
    project: Project,
    *,
    predict: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> Generator[pl.DataFrame]:
    """The logged impressions with their features, in time order, in at least one frame.

    With `predict`, `in_sample` marks the rows whose own or later clicks the model may have seen.
    `on_progress` is given (rows done, rows in all). Close the generator if you stop early.
    """
    live = LiveModel(project.models).current() if predict else None
    if predict and live is None:
        raise ClickloomError("There is no model to predict with. Run `clickloom train` first.")
    done = 0
    with open_history(project) as history, closing(prefetched(_frames(history, live))) as frames:
        table = history.log.manifest.table(IMPRESSIONS)
        total = table.stop - table.first  # too many, if files still hold rows past retention
        for frame in frames:
            yield frame
            done += len(frame)
            on_progress(done, total)
    if not done:
        raise ClickloomError("There are no impressions yet. Run `clickloom ingest FILE` first.")
    if done != total:
        on_progress(done, done)


@fork_safe
def export(
    project: Project,
    path: Path,
    *,
    predict: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> int:
    """Write `export_frames` to the kind of file that `path` names, and return its number of rows.

    In a forked process this runs in a new interpreter, so `on_progress` must pickle there.
    """
    write, rows = writer_for(path), 0

    def counted(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        nonlocal rows
        for frame in frames:
            rows += len(frame)
            yield frame

    frames = export_frames(project, predict=predict, on_progress=on_progress)
    with closing(frames), replacing(path) as draft:
        write(counted(frames), draft)
    return rows
