"""The paper's 2:1:1 split by time: rows for the embeddings, for the click model, and for a test."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from clickloom_featurestore.features.history import History
from clickloom_featurestore.labels import Labels
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_models.click.fit import ClickFitter
from clickloom_models.click.options import ModelOptions
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.embedding.word_vectors import WordVectors
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_models.text.tokens import AdTexts
from clickloom_workers.pipeline.click_outages import is_labelled
from clickloom_workers.training.sample import Sample, plan_since

_LEAST_CLICKS = 10
_TIMES = 1 << 18  # the timestamps sampled to place the cuts
_COLUMNS = ("position", "query", "title", "description")


@dataclass(frozen=True, slots=True)
class Split:
    """Half of the labelled impressions come before `train_us`, and a quarter from `test_us` on."""

    history: History
    labels: Labels
    train_us: int
    test_us: int

    @classmethod
    def of(cls, history: History, labels: Labels) -> Split:
        log = history.log
        times = pl.col("time_us").gather_every(log.manifest.event_counts.impressions // _TIMES + 1)
        segments = log.manifest.table(IMPRESSIONS).segments
        parts = [log.scan(IMPRESSIONS, [each]).select(times).collect() for each in segments]
        times_us = np.sort(pl.concat(parts)["time_us"].to_numpy()) if parts else np.empty(0, int)
        times_us = times_us[times_us < labels.closed_us]
        times_us = times_us[is_labelled(labels.unlabelled, times_us)]
        if not len(times_us):
            raise ClickloomError(
                "There are no labelled impressions to evaluate on. Ingest impressions and their "
                "clicks, or wait for the worker to close their join.window."
            )
        train_us, test_us = (int(times_us[len(times_us) * n // 4]) for n in (2, 3))
        if not times_us[0] < train_us < test_us:
            raise ClickloomError(
                "The log cannot be split by time: too many impressions share a timestamp. "
                "Ingest more events, spread over time."
            )
        return cls(history, labels, train_us, test_us)

    def first_half(self) -> Iterator[pl.DataFrame]:
        """The first half's texts and `clicked`, in time order, a batch at a time."""
        for span in self.history.spans((), 0, self.train_us, columns=_COLUMNS):
            batch = span.impressions
            batch = batch.filter(is_labelled(self.labels.unlabelled, batch["time_us"].to_numpy()))
            yield batch.with_columns(clicked=pl.col("click_us").is_not_null())

    def draw(self, embeddings: Mapping[str, WordVectors]) -> tuple[Holdout, dict[str, Array]]:
        """The second half, sampled to fit `train.memory`, with each embedding's similarities.

        Those are float32 [feature, row], for the training rows and then the test rows.
        """
        settings = self.history.project.settings
        plan = plan_since(self.history, self.labels, self.train_us)
        top_only = settings.train.positions == "top"
        found = {name: [np.empty((len(SIMILARITY_FEATURES), 0), np.float32)] for name in embeddings}

        def choose(impressions: pl.DataFrame) -> Array:
            unscored = (impressions["position"] > 1) & (impressions["time_us"] >= self.test_us)
            return plan.choose(impressions) & ~(top_only & unscored.to_numpy())

        def parts() -> Iterator[Sample]:
            for part in self.history.logged(choose):
                texts = AdTexts.of_frame(part.impressions)
                for name, embedding in embeddings.items():
                    found[name].append(embedding.similarities(texts))
                yield plan.thin(Sample.of(part))

        sample = Sample.joined(settings, parts())
        test = sample.since(self.test_us)
        holdout = Holdout(sample.take(slice(len(sample) - len(test))), test, top_only)
        holdout.check()
        return holdout, {name: np.concatenate(each, axis=1) for name, each in found.items()}


@dataclass(frozen=True, slots=True)
class Holdout:
    """The test rows are of the positions that the weights are fitted to."""

    train: Sample
    test: Sample
    top_only: bool

    def check(self) -> None:
        for name, part in (("third", self.train), ("last", self.test)):
            clicked = part.clicked[(part.rows.positions == 1) | (not self.top_only)]
            if min(clicked.sum(), (~clicked).sum()) < _LEAST_CLICKS:
                where = " at position 1" if self.top_only else ""
                remedy = ', or set train.positions = "all"' if self.top_only else ""
                raise ClickloomError(
                    f"The {name} quarter of the log has {len(clicked):,} impressions{where} with "
                    f"{clicked.sum():,} clicks. Evaluating needs {_LEAST_CLICKS} clicked and "
                    f"{_LEAST_CLICKS} not. Ingest more events, spread over time{remedy}."
                )

    def predictions(self, options: ModelOptions) -> Array:
        """For the test rows, from a model fitted to the training rows."""
        train, fitter = self.train, ClickFitter(options, top_only=self.top_only)
        return fitter.fit(train.rows, train.clicked, train.weights).predict(self.test.rows)

    def with_similarities(self, similarities: Array) -> Holdout:
        def changed(sample: Sample, given: Array) -> Sample:
            values = sample.rows.values.copy()
            values[[sample.rows.names.index(name) for name in SIMILARITY_FEATURES]] = given
            return replace(sample, rows=replace(sample.rows, values=values))

        early, late = np.split(similarities, [len(self.train)], axis=1)
        return Holdout(changed(self.train, early), changed(self.test, late), self.top_only)
