"""Running Kafka topics through the pipeline."""

import time
from contextlib import closing
from dataclasses import replace
from threading import Event

from clickloom_featurestore.concurrency.prefetch import prefetched_on_request
from clickloom_featurestore.log.manifest import EventCounts
from clickloom_featurestore.project import Project
from clickloom_workers.cluster.replica_state import as_progress, replica_state, require_standalone
from clickloom_workers.kafka.source import KafkaSource
from clickloom_workers.maintenance.migrate import migrate
from clickloom_workers.monitoring.heartbeat_writer import open_heartbeat_writer
from clickloom_workers.pipeline.pipeline import open_pipeline

_REPORT_SECONDS = 5.0


def run_worker(
    project: Project,
    stop: Event,
    *,
    format: str | None = None,
    until_caught_up: bool = False,
    reset_offsets: bool = False,
    leave_cluster: bool = False,
) -> EventCounts:
    """Consume until `stop` is set, and return what this run added."""
    with project.writer_lock():
        migrate(project)
        before = project.manifest()
        if not leave_cluster:
            require_standalone(before)
        with (
            closing(KafkaSource(project.settings, before, format, reset_offsets)) as source,
            open_heartbeat_writer(project) as heartbeat,
            open_pipeline(project) as pipeline,
            closing(prefetched_on_request(source.batches(stop, until_caught_up))) as batches,
        ):
            reported_s = time.monotonic()
            for batch, read_next in batches:
                # Reading beside a live batch's join slows it: both need the interpreter's lock.
                if not batch.is_live:
                    read_next()
                if replica_state(pipeline.manifest):
                    batch = replace(batch, progress=batch.progress | as_progress(None))
                pipeline.process(batch, on_joined=read_next)
                heartbeat.beat(pipeline)
                if time.monotonic() > reported_s + _REPORT_SECONDS:
                    source.report(pipeline.manifest)
                    reported_s = time.monotonic()
            source.report(pipeline.manifest)
        return pipeline.manifest.event_counts.plus(before.event_counts, -1)
