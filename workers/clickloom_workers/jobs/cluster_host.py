"""One host of a cluster, with any of the roles."""

import logging
from collections.abc import Collection
from contextlib import closing
from functools import partial
from threading import Event

from clickloom_featurestore.concurrency.prefetch import prefetched
from clickloom_featurestore.project import Project
from clickloom_workers.cluster.background import in_background
from clickloom_workers.cluster.children import Children
from clickloom_workers.cluster.group import reset_group
from clickloom_workers.cluster.origin import find_origin
from clickloom_workers.cluster.relay import run_relay
from clickloom_workers.cluster.topics import Names, ensure_topics

ROLES = ("join", "embed", "store")
_log = logging.getLogger(__name__)


def run_host(
    project: Project,
    stop: Event,
    *,
    roles: Collection[str] = ROLES,
    processes: int = 1,
    format: str | None = None,
    reset_offsets: bool = False,
) -> None:
    """Run until `stop` is set. `processes` is for joining, and again for training embeddings.

    Embeddings are trained from a replica's log, so the embed role includes the store role.
    """
    ensure_topics(project.settings, stop)
    if reset_offsets:
        reset_group(project.settings)
    if set(roles) == {"join"} and processes == 1:
        run_relay(stop, project.settings, format)
        return
    with Children(processes * ("join" in roles), stop, run_relay, project.settings, format):
        if set(roles) == {"join"}:
            stop.wait()
        else:
            _run_replica(project, stop, processes * ("embed" in roles))


def _run_replica(project: Project, stop: Event, trainers: int) -> None:
    from clickloom_workers.cluster.replica import ReplicaSource
    from clickloom_workers.cluster.shared_embed import SharedEmbed
    from clickloom_workers.cluster.shared_models import share_models
    from clickloom_workers.maintenance.backup import NoBackupError, restore
    from clickloom_workers.maintenance.migrate import migrate
    from clickloom_workers.monitoring.heartbeat_writer import open_heartbeat_writer
    from clickloom_workers.pipeline.pipeline import open_pipeline

    if (backup := project.settings.cluster.backup) and not project.manifest().tables:
        try:
            restore(project, backup)
        except NoBackupError as error:  # as for the first replica
            _log.warning("Starting with no state, since cluster.backup gave none: %s", error)
    with project.writer_lock():
        migrate(project)
        manifest = project.manifest()
        if (origin := find_origin(project.settings, stop, manifest)) is None:
            return
        names = Names.of(project.settings)
        embed = partial(SharedEmbed, stop=stop, processes=trainers)
        with (
            closing(ReplicaSource(project.settings, manifest, origin)) as source,
            open_heartbeat_writer(project, (names.events, names.matrix, names.models)) as heartbeat,
            open_pipeline(project, embed=embed) as pipeline,
            closing(prefetched(source.batches(stop))) as batches,
            in_background(stop, share_models, project, stop),
        ):
            for batch in batches:
                pipeline.process(batch)
                heartbeat.beat(pipeline)
