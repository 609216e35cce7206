"""The embed stage: scores impressions as they arrive, and trains on them once their label is in."""

from contextlib import ExitStack, closing

import numpy as np
import polars as pl

from clickloom_featurestore.embedding.matrix import MatrixWriter
from clickloom_featurestore.log.manifest import ClickOutage, Labels
from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.text.tokens import AdTexts
from clickloom_workers.pipeline.click_outages import is_labelled

TRAINING_COLUMNS = ("seq", "time_us", "id", "position", "query", "title", "description")
_TRAIN_ROWS = 1 << 17
_SNAPSHOT_EVENT_US = 86_400_000_000  # so that a replay leaves snapshots for history too
_SNAPSHOT_ROWS = 50_000


def train_on_rows(
    model: MatrixWriter | Embedding,
    log: Log,
    rows: pl.DataFrame,
    unlabelled: tuple[ClickOutage, ...],
) -> None:
    """Train on impressions of the log whose windows have closed, but for timestamp outliers."""
    times_us = rows["time_us"].to_numpy()
    rows = rows.filter(is_labelled(unlabelled, times_us) & (times_us <= log.manifest.newest_us))
    if len(rows):
        rows = log.with_labels(rows)
        model.train(
            AdTexts.of_frame(rows),
            rows["click_us"].is_not_null().to_numpy(writable=True),
            rows["position"].to_numpy(writable=True),
            rows["time_us"].to_numpy(writable=True),
        )


def is_open(log: Log, closed_us: int) -> pl.Expr:
    """Whether training must wait for an impression's label. It does not wait for an outlier."""
    return pl.col("time_us").is_between(closed_us, log.manifest.newest_us)


class Embed:
    def __init__(self, project: Project, resources: ExitStack) -> None:
        self._matrix = resources.enter_context(
            closing(MatrixWriter(project.matrix, project.settings.embedding))
        )
        self._next_us = 0  # the time of the first row that is known to be still open
        self._record_snapshot()

    def scored(self, impressions: pl.DataFrame, texts: AdTexts) -> pl.DataFrame:
        """Add the similarities, null where the matrix has learned from that moment or later."""
        values = self._matrix.similarities(texts)
        values[:, impressions["time_us"].to_numpy() <= self._matrix.trained_until_us] = np.nan
        columns = zip(SIMILARITY_FEATURES, values, strict=True)
        return impressions.hstack([pl.Series(*column, nan_to_null=True) for column in columns])

    def learn(self, log: Log, labels: Labels) -> None:
        """Train, in the log's order, up to the first impression whose window is still open.

        Rows in a click outage are passed over.
        """
        while labels.closed_us > self._next_us and self._learn_some(log, labels):
            pass
        self._snapshot_if_due()

    def rewind(self, time_us: int) -> None:
        """If the stream's time has gone back, unlearn what came after it."""
        if self._matrix.trained_until_us > time_us:
            self._matrix.rewind(time_us)
            self._next_us = 0
            self._record_snapshot()

    def _snapshot_if_due(self) -> None:
        rows = self._matrix.cursor - self._snapshot_cursor
        event_us = self._matrix.trained_until_us - self._snapshot_us
        if rows >= _SNAPSHOT_ROWS and event_us >= _SNAPSHOT_EVENT_US:
            self._matrix.snapshot()
            self._record_snapshot()

    def _learn_some(self, log: Log, labels: Labels) -> bool:
        first = self._matrix.cursor
        stop = log.stop_after(IMPRESSIONS, first, _TRAIN_ROWS)
        if first >= stop:
            return False
        rows = log.numbered(IMPRESSIONS, first, stop).select(TRAINING_COLUMNS).collect()
        still_open = rows.select(is_open(log, labels.closed_us)).to_series().arg_true()
        if len(still_open):
            stop, self._next_us = rows.select("seq", "time_us").row(still_open[0])
            rows = rows.head(still_open[0])
        train_on_rows(self._matrix, log, rows, labels.unlabelled)
        self._matrix.cursor = stop
        return not len(still_open)

    def _record_snapshot(self) -> None:
        self._snapshot_cursor, self._snapshot_us = (
            self._matrix.cursor,
            self._matrix.trained_until_us,
        )
