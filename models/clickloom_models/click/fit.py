"""Fitting a click model, from feature rows to calibrated weights."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import sklearn.cluster  # noqa: F401  Loads OpenMP, which must be there for its threads to be limited.
from threadpoolctl import threadpool_limits

from clickloom_models.click.affinity import FIELDS, NAME, NO_AFFINITY
from clickloom_models.click.bins import CODES
from clickloom_models.click.boosting import Rows, boost
from clickloom_models.click.calibration import (
    fit_code_shifts,
    fit_examination,
    fit_shift,
    fit_slope,
)
from clickloom_models.click.design import Design, select
from clickloom_models.click.encoder import Encoder, blocks
from clickloom_models.click.fit_affinity import Blend, Pairs
from clickloom_models.click.fit_encoder import fit_encoder, refit_history, sample_of
from clickloom_models.click.forest import Forest
from clickloom_models.click.model import ClickModel, log_odds
from clickloom_models.click.options import ModelOptions
from clickloom_models.click.sources import CLOCK, is_excluded
from clickloom_models.click.trend import Trend, sum_by_code
from clickloom_models.errors import ClickloomError
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array

_LEAST_ROWS = 10
_REFIT_STEPS = 5
_CALIBRATION_CLICKS = 4000  # The intercept is fitted to the newest rows with this many clicks.


@dataclass(frozen=True, slots=True)
class _Choice:
    loss: float
    rate: float
    l1: float
    slope: float


@dataclass(frozen=True, slots=True)
class _Labelled:
    """Rows of all positions, in time order."""

    rows: FeatureRows
    clicked: Array
    weights: Array
    fitted: Array  # The rows that the logistic sees.

    @classmethod
    def of(cls, rows: FeatureRows, clicked: Array, weights: Array | None, top_only: bool) -> Self:
        clicked = (np.asarray(clicked) != 0).astype(np.float32)
        weights = np.ones(len(rows), np.float32) if weights is None else weights.astype(np.float32)
        fitted = np.flatnonzero(rows.positions == 1) if top_only else np.arange(len(rows))
        _check(rows, clicked, weights, fitted, top_only)
        return cls(rows, clicked, weights, fitted)

    def labels(self) -> tuple[Array, Array, float]:
        """The fitted rows' labels, weights and mean log odds. A click's mean weight becomes 1."""
        clicked, weights = self.clicked[self.fitted], self.weights[self.fitted]
        weights /= weights[clicked > 0].mean()
        odds = (weights @ clicked + 0.5) / (weights @ (1 - clicked) + 0.5)
        return clicked, weights, float(np.log(odds))

    def codes(self, encoder: Encoder, past: Array, spare: int) -> Array:
        """uint8 [column, fitted row], ending with `spare` columns for the caller to fill."""
        width = encoder.first_tree + len(encoder.forest)
        codes = np.empty((width + spare, len(self.fitted)), np.uint8)
        for block in blocks(len(self.fitted)):
            codes[:width, block] = _encode(encoder, self.rows, past, self.fitted[block])
        return codes


class ClickFitter:
    """Fits to rows of all positions, in time order. A weight is the impressions a row stands for.

    With `top_only` the logistic sees position 1 alone, and the other positions scale from it.
    """

    def __init__(self, options: ModelOptions, *, top_only: bool) -> None:
        self._options, self._top_only = options, top_only

    # One thread makes sums repeatable, and leaves the other cores to the worker.
    def fit(self, rows: FeatureRows, clicked: Array, weights: Array | None = None) -> ClickModel:
        with threadpool_limits(1):
            return self._fit(_Labelled.of(rows, clicked, weights, self._top_only))

    def refit(self, rows: FeatureRows, clicked: Array, weights: Array | None = None) -> ClickModel:
        """Fit to more rows, keeping the bins, trees, hyperparameters and blend that `fit` chose."""
        given = _Labelled.of(rows, clicked, weights, self._top_only)
        with threadpool_limits(1):
            encoder, past = refit_history(
                self._encoder, rows, given.clicked, given.weights, self._options
            )
            codes = given.codes(encoder, past, 0)
            design = Design.of(codes, self._terms, *given.labels()[:2])
            model, scored = self._fit_weights(given, encoder, past, codes, design)
            if self._blend is None:
                return model
            pairs, rank = Pairs.of(rows, given.fitted), self._options.affinity_factors
            return replace(model, affinity=pairs.fit_affinity(scored, self._blend, rank))

    def _fit(self, given: _Labelled) -> ClickModel:
        # 1. Tables, bins and conjunctions.
        options, rows, fitted = self._options, given.rows, given.fitted
        encoder, past = fit_encoder(rows, given.clicked, given.weights, fitted, options)
        codes = given.codes(encoder, past, options.trees)

        # 2. Selection, trend and trees, from the early rows.
        clicked, weights, mean_logit = given.labels()
        early = len(fitted) - max(round(len(fitted) * options.validation_share), 1)
        plain = codes[: encoder.first_tree]
        selected = select(plain, clicked[:early]) if options.selection else np.arange(len(plain))
        start = np.zeros((len(plain), CODES), np.float32)
        self._trend = None
        if options.trend and len(selected):
            self._trend = Trend(encoder, plain, selected, clicked, weights)
            start = self._trend.fit(plain, clicked[:early], weights[:early], mean_logit)
        if options.trees:
            unexplained = Rows(plain, clicked, weights, log_odds(plain, start, mean_logit))
            forest, leaf_values = _grow(encoder, unexplained, early, options)
            encoder, start = replace(encoder, forest=forest), np.concatenate([start, leaf_values])
            codes = codes[: len(start)]
            forest.encode(codes, len(plain))

        # 3. Choose the hyperparameters on the late rows, then fit the weights to all.
        self._encoder, self._start = encoder, start
        self._terms = np.append(selected, np.arange(len(plain), len(codes)))
        design = Design.of(codes, self._terms, clicked, weights)
        self._choice = _choose(design, codes, start, mean_logit, early, options)
        model, scored = self._fit_weights(given, encoder, past, codes, design)

        # 4. Latent factors, if they help on the late rows.
        self._blend: Blend | None = None
        has_ids = set(FIELDS) <= set(rows.fields)
        if not options.affinity_factors or not has_ids or is_excluded(NAME, options):
            return model
        pairs, rank = Pairs.of(rows, fitted), options.affinity_factors
        self._blend = pairs.fit_blend(scored, early, rank)
        if self._blend is None:
            return model
        return replace(model, affinity=pairs.fit_affinity(scored, self._blend, rank))

    def _fit_weights(
        self, given: _Labelled, encoder: Encoder, past: Array, codes: Array, design: Design
    ) -> tuple[ClickModel, Rows]:
        """A calibrated model with no affinity, and the fitted rows as it scores them."""
        clicked, weights, mean_logit = given.labels()
        choice, start = self._choice, self._start.copy()
        if self._trend:
            plain = codes[: encoder.first_tree]
            start[: len(plain)] = self._trend.fit(plain, clicked, weights, mean_logit, _REFIT_STEPS)
        table = design.fit(start, log_odds(codes, start, mean_logit), choice.rate, choice.l1)
        table *= choice.slope
        if "position" in encoder.names:  # The penalty must not leave a position miscalibrated.
            at = encoder.names.index("position")
            table[at] += fit_code_shifts(log_odds(codes, table, 0.0), codes[at], clicked, weights)
        means = (sum_by_code(codes, weights) * table).sum(axis=1) / weights.sum()

        # The intercept and the examination rates are fitted to the newest rows.
        early = int(len(clicked) * (1 - self._options.validation_share))
        recent = min(early, np.flatnonzero(clicked)[-_CALIBRATION_CLICKS:][0])
        if clicked[recent:].sum() < _CALIBRATION_CLICKS:
            recent = 0
        logits = log_odds(codes, table, 0.0)
        bias = fit_shift(logits[recent:], clicked[recent:], weights[recent:])
        model = ClickModel(
            encoder, table, bias, means, NO_AFFINITY, np.ones(1), choice.l1, choice.rate
        )
        if self._top_only:
            model = replace(model, examination=_examination(model, given, past, recent))
        return model, Rows(codes, clicked, weights, logits + bias)


def _examination(model: ClickModel, given: _Labelled, past: Array, recent: int) -> Array:
    # A sample may hold few of the lower rows, so their rates can need a longer period.
    rows = given.rows
    lower = np.flatnonzero((rows.positions != 1) & (given.clicked > 0))[-_CALIBRATION_CLICKS:]
    newest = np.arange(lower.min(initial=given.fitted[recent]), len(rows))
    parts = (_encode(model.encoder, rows, past, newest[block]) for block in blocks(len(newest)))
    at_top = np.concatenate([log_odds(part, model.weights, model.bias) for part in parts])
    return fit_examination(
        at_top, rows.positions[newest], given.clicked[newest], given.weights[newest]
    )


def _encode(encoder: Encoder, rows: FeatureRows, past: Array, chosen: Array) -> Array:
    unbroken = chosen[-1] - chosen[0] == len(chosen) - 1  # A slice copies much faster.
    part = slice(chosen[0], chosen[-1] + 1) if unbroken else chosen
    return encoder.encode(rows.take(part), past[:, part])


def _grow(encoder: Encoder, rows: Rows, early: int, options: ModelOptions) -> tuple[Forest, Array]:
    def part(chosen: Array) -> Rows:
        chosen = sample_of(chosen, options.tree_rows)
        codes = np.empty((encoder.first_pair + 1, len(chosen)), np.uint8)
        rows.codes[: encoder.first_pair].take(chosen, axis=1, out=codes[:-1], mode="clip")
        return Rows(codes, *(array[chosen] for array in rows[1:]))

    # In a short log, the clock would let a tree memorize one period.
    columns = np.flatnonzero([name not in CLOCK for name in encoder.names])
    grown, held = map(part, np.split(np.arange(len(rows.clicked)), [early]))
    return boost(grown, held, columns, options.trees if len(columns) else 0, options.tree_depth)


def _choose(
    design: Design, codes: Array, start: Array, mean_logit: float, early: int, options: ModelOptions
) -> _Choice:
    """The best learning rate at a middling L1 strength, then the best strength at that rate."""
    early_logits, late_codes = log_odds(codes, start, mean_logit)[:early], codes[:, early:].copy()

    @cache
    def trial(rate: float, l1: float) -> _Choice:
        logits = log_odds(late_codes, design.fit(start, early_logits, rate, l1), mean_logit)
        slope, loss = fit_slope(logits, design.clicked[early:], design.weights[early:])
        return _Choice(loss, rate, l1, slope)

    middling = sorted(options.l1)[len(options.l1) // 2]
    rate = min(options.learning_rates, key=lambda rate: trial(rate, middling).loss)
    return trial(rate, min(options.l1, key=lambda l1: trial(rate, l1).loss))


def _check(
    rows: FeatureRows, clicked: Array, weights: Array, fitted: Array, top_only: bool
) -> None:
    if not len(rows) == len(clicked) == len(weights):
        raise ValueError("rows, clicked and weights differ in length")
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError("weights must be positive and finite")
    if (np.diff(rows.times_us) < 0).any():
        raise ValueError("rows must be in time order")
    clicks = int(np.count_nonzero(clicked[fitted]))
    if len(fitted) < _LEAST_ROWS or not 0 < clicks < len(fitted):
        where = " at position 1" if top_only else ""
        remedy = ', or set train.positions = "all"' if top_only else ""
        raise ClickloomError(
            f"Cannot fit a click model to {len(fitted)} impressions{where} with {clicks} clicks:"
            f" it needs {_LEAST_ROWS}, some clicked and some not. Ingest more events{remedy}."
        )
