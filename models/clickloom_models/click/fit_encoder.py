"""Fitting everything that comes before the trees: tables, bins, categories and conjunctions."""

from dataclasses import replace

import numpy as np

from clickloom_models.click.bins import fit_bins, fit_categories, is_similarity
from clickloom_models.click.conjunctions import fit_conjunctions
from clickloom_models.click.encoder import Encoder, Measures, blocks
from clickloom_models.click.forest import Forest
from clickloom_models.click.group_history import GroupHistory, replay
from clickloom_models.click.options import CONJUNCTIONS, MAX_BINS, ModelOptions
from clickloom_models.click.segments import Segments, fit_segments
from clickloom_models.click.sources import CLOCK, Sources, fit_sources, is_excluded, locate
from clickloom_models.errors import ClickloomError
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array

_SAMPLE_ROWS = 20_000
_GROUPS = ("segment_", "user_peers_", "user_query_segment_")
# These fields reach the model only through their counters. Every other field is context.
_IDS = frozenset(
    {"impression_id", "request_id", "query", "user_id", "ad_id", "title", "description", "url"}
    | {"bid_term", "ad_group_id", "campaign_id", "advertiser_id"}
)


def sample_of(rows: Array, most: int) -> Array:
    """At most so many of these row numbers, in order, and the same ones every time."""
    if len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def fit_encoder(
    rows: FeatureRows, clicked: Array, weights: Array, fitted: Array, options: ModelOptions
) -> tuple[Encoder, Array]:
    """An encoder with no trees, binned to suit the `fitted` rows, and the tables' past values."""
    chosen = sample_of(fitted, _SAMPLE_ROWS)
    sample = rows.take(chosen)
    measures, past = _fit_measures(rows, clicked, weights, sample, options)

    counts = {name: _bin_count(name, options) for name in measures.names}
    counts = {name: count for name, count in counts.items() if count}
    bins = fit_bins(measures.numbers(sample, past[:, chosen]), measures.names, counts)
    context = tuple(
        name
        for name in rows.fields
        if options.context and name not in _IDS and not is_excluded(name, options)
    )
    encoder = Encoder(
        measures,
        bins,
        fit_categories(sample, context),
        fit_conjunctions(np.empty((0, 0), np.uint8), []),
        Forest(np.empty((0, 1), np.uint32), np.empty((0, 1), np.uint8), 0),
    )
    _check_conjunctions(options, {*rows.names, *measures.names, *(set(rows.fields) - _IDS)})
    codes = encoder.encode(sample, past[:, chosen])
    conjunctions = fit_conjunctions(codes, _pairs(encoder.names, options))
    return replace(encoder, conjunctions=conjunctions), past


def refit_history(
    encoder: Encoder, rows: FeatureRows, clicked: Array, weights: Array, options: ModelOptions
) -> tuple[Encoder, Array]:
    """The same encoder with its tables counted from these rows, and their past values."""
    measures = encoder.measures
    history, past = _replay(measures.sources, measures.segments, rows, clicked, weights, options)
    return replace(encoder, measures=replace(measures, history=history)), past


def _fit_measures(
    rows: FeatureRows, clicked: Array, weights: Array, sample: FeatureRows, options: ModelOptions
) -> tuple[Measures, Array]:
    sources = fit_sources(sample, options)
    segments = fit_segments(sources.numbers(sample, 0), sources.names, options)
    history, past = _replay(sources, segments, rows, clicked, weights, options)
    user_clicks = int(locate(("user_clicks",), sources.names)[0])
    return Measures(sources, segments, history, user_clicks), past


def _replay(
    sources: Sources,
    segments: Segments,
    rows: FeatureRows,
    clicked: Array,
    weights: Array,
    options: ModelOptions,
) -> tuple[GroupHistory, Array]:
    keys = np.empty((len(segments.tables), len(rows)), np.uint64)
    for block in blocks(len(rows)):
        part = rows.take(block)
        keys[:, block] = segments.keys(sources.numbers(part, 0), part)
    return replay(
        segments.tables,
        keys,
        times_us=rows.times_us,
        positions=rows.positions,
        clicked=clicked,
        weights=weights,
        most_entries=options.segment_entries,
    )


def _bin_count(name: str, options: ModelOptions) -> int:
    # A group's exposure only ever grows, so its bins would be periods of the training data.
    grows = name.startswith(_GROUPS) and not name.endswith("_coec")
    if grows or is_excluded(name, options):
        return 0
    # COEC, expected clicks and exposure say as much as raw counts, and drift less in a young log.
    is_raw = name.endswith(("_impressions", "_clicks")) and not name.endswith("_expected_clicks")
    is_wanted = name.startswith("user_") or any(name in pair for pair in options.conjunctions)
    if is_raw and not is_wanted and not options.raw_counts:
        return 0
    if name in CLOCK:
        return MAX_BINS if options.context else 0
    if name == "position":
        return MAX_BINS
    return options.similarity_bins if is_similarity(name) else options.bins


def _check_conjunctions(options: ModelOptions, known: set[str]) -> None:
    for pair in options.conjunctions:
        for name in pair:
            if name not in known and pair not in CONJUNCTIONS:
                raise ClickloomError(
                    f"model.conjunctions names {name!r}, which is not a feature. Use a column of"
                    " `clickloom export`, a context field, position, hour or weekday."
                )


def _pairs(names: tuple[str, ...], options: ModelOptions) -> list[tuple[int, int]]:
    pairs = list(options.conjunctions)
    if options.evidence_conjunctions:
        families = (name.removesuffix("_coec") for name in names if name.endswith("_coec"))
        pairs += [(f"{family}_coec", f"{family}_expected_clicks") for family in families]
    return [(names.index(a), names.index(b)) for a, b in pairs if a in names and b in names]
