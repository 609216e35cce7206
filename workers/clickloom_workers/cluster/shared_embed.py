"""The embed stage of a replica: one host leads and trains, and the others follow its matrix.

Both happen on a thread of their own, so that counting never waits for Kafka or for training.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from itertools import islice
from threading import Event
from typing import Any, NamedTuple

import polars as pl

from clickloom_featurestore.embedding.feed import MatrixFeed
from clickloom_featurestore.log.manifest import ClickOutage, Labels
from clickloom_featurestore.log.reader import Log, open_log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_workers.cluster.background import in_background
from clickloom_workers.cluster.compacted import CompactedTopic
from clickloom_workers.cluster.hogwild import Hogwild
from clickloom_workers.cluster.membership import Membership
from clickloom_workers.cluster.topics import Names
from clickloom_workers.pipeline.embed import Embed, is_open

_EVERY_S = 1.0
_IDLE_S = 0.25
_REST_FACTOR = 4  # a leader trains for at least this many times as long as it takes to publish
_TRANSACTION_MESSAGES = 16
_log = logging.getLogger(__name__)


class _Closed(NamedTuple):
    """Among the log's first `rows` impressions, those before `time_us` have final labels."""

    time_us: int = 0
    rows: int = 0
    unlabelled: tuple[ClickOutage, ...] = ()

    def first_open(self, log: Log, cursor: int) -> int:
        for segment in log.manifest.table(IMPRESSIONS).segments:
            if cursor < segment.stop and segment.max_us >= self.time_us:
                waits = is_open(log, self.time_us) & (pl.col("seq") >= cursor)
                rows = log.scan(IMPRESSIONS, [segment]).filter(waits).select("seq")
                if len(found := rows.head(1).collect()):
                    return min(int(found.item()), self.rows)
        return self.rows


class SharedEmbed(Embed):
    def __init__(self, project: Project, resources: ExitStack, stop: Event, processes: int) -> None:
        """With no `processes` to train in, it only follows."""
        super().__init__(project, resources)
        settings, names, self._stop = project.settings, Names.of(project.settings), stop
        self._project, self._closed = project, _Closed()
        self._topic = resources.enter_context(closing(CompactedTopic(settings, names.matrix, stop)))
        self._feed = MatrixFeed(self._matrix)
        self._hogwild = Hogwild(project, self._matrix, processes, stop, resources)
        self._membership = None
        if processes:
            membership = Membership(settings, f"{names.cluster}.embed", {names.matrix})
            self._membership = resources.enter_context(closing(membership))
        resources.enter_context(in_background(stop, self._share))

    def learn(self, log: Log, labels: Labels) -> None:
        """Only record how far a leader may train."""
        self._closed = _Closed(
            labels.closed_us, log.manifest.table(IMPRESSIONS).stop, labels.unlabelled
        )

    def rewind(self, time_us: int) -> None:
        """Does nothing: the matrix is the leader's, and may be newer than this replica's log."""

    def _share(self) -> None:
        while not self._stop.is_set():
            self._follow(self._topic.read())
            if membership := self._membership:
                membership.changed()
                if membership.partitions and self._follow(self._topic.claim()):
                    self._topic.pause()
                    self._lead(membership)
                    if not self._stop.is_set():
                        # What was trained and never published is overwritten from the topic.
                        self._topic.rewind()
                        self._feed = MatrixFeed(self._matrix)

    def _follow(self, changes: Mapping[bytes, bytes | None] | None) -> bool:
        if changes is not None:
            self._feed.apply([value for value in changes.values() if value])
            self._snapshot_if_due()
        return changes is not None

    def _lead(self, membership: Membership) -> None:
        """Until a rebalance, or a write that fails."""
        _log.info("This host now trains the embedding, from row %d.", self._matrix.cursor)
        proof, published, publish_s = membership.proof, -1, 0.0
        closed, closed_rows = _Closed(), 0
        while not self._stop.is_set() and not membership.changed():
            if published != self._matrix.cursor and (started_s := time.monotonic()) >= publish_s:
                if not self._publish(proof):
                    return
                published, now_s = self._matrix.cursor, time.monotonic()
                publish_s = now_s + max(_EVERY_S, _REST_FACTOR * (now_s - started_s))
            cursor = self._matrix.cursor
            if closed_rows <= cursor < self._closed.rows and closed is not self._closed:
                closed = self._closed
                with open_log(self._project.log) as log:
                    closed_rows = closed.first_open(log, cursor)
            if cursor < closed_rows:
                self._hogwild.train(closed_rows, closed.unlabelled)
            else:
                self._stop.wait(_IDLE_S)
            self._snapshot_if_due()

    def _publish(self, proof: Any) -> bool:
        changes = self._feed.changes()
        while some := list(islice(changes, _TRANSACTION_MESSAGES)):
            if self._stop.is_set() or not self._topic.write(some, proof):
                return False
        return True
