"""Running files and data frames through the pipeline."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import NamedTuple

from clickloom_featurestore.concurrency.prefetch import prefetched
from clickloom_featurestore.log.manifest import EventCounts
from clickloom_featurestore.log.reader import END_OF_TIME_US, Log, open_log
from clickloom_featurestore.project import Project
from clickloom_workers.cluster.replica_state import require_standalone
from clickloom_workers.maintenance.migrate import migrate
from clickloom_workers.pipeline.pipeline import open_pipeline
from clickloom_workers.reading.check import Check, check
from clickloom_workers.reading.files import FileSource
from clickloom_workers.reading.inputs import Input
from clickloom_workers.runtime.progress import OnProgress, ignore_progress


class Ingested(NamedTuple):
    added: EventCounts
    rejected_by_cause: dict[str, int]
    skipped_files: list[str]
    warnings: list[str]


def ingest(
    project: Project,
    paths: Sequence[Path | str | Input],
    *,
    format: str | None = None,
    on_progress: OnProgress = ignore_progress,
) -> Ingested:
    """Count every event in these files that has not been counted, and close every window.

    `on_progress` is given (done, total). Reading the files is the first third.
    """
    with project.writer_lock(), project.scratch() as scratch:
        migrate(project)
        before, causes, done = project.manifest(), Counter[str](), 0
        require_standalone(before)
        files = FileSource(
            paths,
            project.settings,
            before.sources,
            scratch,
            format=format,
            log=Log(project.log, before),
            on_progress=lambda share: on_progress(round(100 * share), 300),
        )
        with (
            files as source,
            open_pipeline(project, source.events) as pipeline,
            closing(prefetched(source)) as batches,
        ):
            for batch in batches:
                pipeline.process(batch)
                causes.update(batch.rejects["cause"].to_list())
                done += len(batch.events)
                on_progress(source.events + 2 * done, 3 * source.events or 1)
            pipeline.close_windows(END_OF_TIME_US)
        added = pipeline.manifest.event_counts.plus(before.event_counts, -1)
        return Ingested(
            added, dict(causes.most_common()), source.run.skipped, source.run.warnings()
        )


def check_ingest(
    project: Project, paths: Sequence[Path | str | Input], *, format: str | None = None
) -> Check:
    """What `ingest` would make of these files, given what the project holds. Changes nothing."""
    with open_log(project.log) if project.log.exists() else nullcontext() as log:
        return check(paths, project.settings, format=format, log=log)
