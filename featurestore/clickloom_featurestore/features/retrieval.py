"""Features for any keys at any past moments, in one replay of the columns and keys they need."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import polars as pl

from clickloom_featurestore.catalogue.changes import values_as_of
from clickloom_featurestore.concurrency.prefetch import prefetched
from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.embedding.matrix import MatrixReader
from clickloom_featurestore.features.assembler import Features, Inputs, assemble
from clickloom_featurestore.features.history import History, Replay, Span, tokenized
from clickloom_featurestore.features.selection import Selection, key_of
from clickloom_featurestore.features.views import DERIVED_VIEWS, PREDICTION, SIMILARITY
from clickloom_featurestore.log.tables import CATALOGUE
from clickloom_featurestore.registry.live_model import LiveModel, VersionedModel, load_version
from clickloom_featurestore.registry.registry import Registry
from clickloom_featurestore.settings.families import AD, AD_FIELDS, PROFILE_PART, QUERY, USER
from clickloom_featurestore.storage.bloom import add_keys, may_hold, word_of
from clickloom_featurestore.storage.hash_table import LOOKAHEAD
from clickloom_featurestore.storage.keys import hash_fields
from clickloom_featurestore.storage.store import MIN_TABLE_BYTES
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.embedding.word_vectors import WordVectors
from clickloom_models.jit import Array, inline_kernel, kernel, prefetch
from clickloom_models.text.tokens import AdTexts
from clickloom_models.units import Size

_KEYS_PER_FILTER_WORD = 4
_THREADS = 2
_ASSEMBLED_AT_ONCE = 1 << 13


def retrieve(history: History, only: Selection, fields: pl.DataFrame, times_us: Array) -> Array:
    """float64 [feature, row], in the order of `only.names`, each row as of its own time.

    `fields` has text columns such as `query`, `user_id` and `ad_id`. An ad's fields are those of
    that moment, and a user's profile is that of their earlier impressions.
    """
    if not len(times_us):
        return np.empty((len(only.names), 0))
    order = np.argsort(times_us, kind="stable")
    rows = _with_ad_fields(history, only, fields.with_columns(time_us=times_us)[order])
    layout, times_us = only.layout, times_us[order]
    values = np.full((len(only.names), len(rows)), np.nan)
    hashes, positions = hash_fields(rows, layout.fields), np.ones(len(rows), np.int32)
    asked = Features(only.names, values, layout.fields, hashes, times_us, positions)
    similarities = values[only.computed[SIMILARITY][1] if SIMILARITY in only.computed else slice(0)]
    may_be_logged = len(similarities) > 0 and "ad_id" in rows
    reads_profiles = not only.fields.isdisjoint(layout.fields[PROFILE_PART])
    logged = np.zeros(len(rows), bool)
    with ThreadPoolExecutor(_THREADS, "retrieval") as threads:
        tokenizing = threads.submit(tokenized, rows, only)
        if layout.names or may_be_logged or reads_profiles:
            _replay(history, only, asked, logged if may_be_logged else None, threads)
        texts, urls = tokenizing.result()
        if len(similarities):
            _score_unlogged(history, texts, times_us, logged, similarities)
        derives = not only.computed.keys().isdisjoint(DERIVED_VIEWS)
        live = LiveModel(history.project.models).current() if derives else None

        def assemble_part(scoring: VersionedModel | None, part: slice) -> None:
            arrays = hashes[:, part].copy(), times_us[part], positions[part]
            features = Features(only.names, values[:, part], layout.fields, *arrays)
            scores = similarities[:, part].copy()  # `assemble` clears these rows of `values`
            assemble(
                only, features, Inputs(texts.take(part), urls.take(part), scores, scoring, live)
            )

        for model, first, stop in _scoring_models(history, only, times_us) if only.computed else ():
            cuts = [*range(first, stop, _ASSEMBLED_AT_ONCE), stop]
            list(
                threads.map(partial(assemble_part, model), map(slice, cuts, cuts[1:], strict=False))
            )
        list(threads.map(partial(_put_back, order), values))
    return values


def _put_back(order: Array, feature: Array) -> None:
    feature[order] = feature.copy()


def _with_ad_fields(history: History, only: Selection, rows: pl.DataFrame) -> pl.DataFrame:
    wanted = [name for name in AD_FIELDS if name in only.fields and name not in rows]
    if "ad_id" not in rows:
        return rows.with_columns(pl.lit(None, pl.String).alias(name) for name in wanted)
    changes = history.log.scan(CATALOGUE).filter(pl.col("field").is_in(wanted)).collect().lazy()
    return rows.with_columns(
        values_as_of(changes, rows.select("time_us", "ad_id", field=pl.lit(name))).alias(name)
        for name in wanted
    )


@kernel
def _zero_unasked(keys: Array, filtered: Array, asked: Array) -> None:
    for family in filtered:
        own = keys[family]
        for row in range(len(own)):
            prefetch(asked, word_of(asked, own[min(row + LOOKAHEAD, len(own) - 1)]))
            own[row] *= np.uint64(may_hold(asked, own[row]))


class _AskedKeys(CounterLayout):
    """A layout that gives 0 for each key that no row asks for, so that it is not counted."""

    filtered: Array
    asked: Array

    @classmethod
    def among(cls, layout: CounterLayout, hashes: Array) -> _AskedKeys:
        self = cls(*layout)
        # Profiles are learned during the replay, so the keys made of them are not known yet.
        self.filtered = np.flatnonzero(layout.families["fields"] >> PROFILE_PART.start == 0)
        keys = layout.keys(hashes)[self.filtered].ravel()
        self.asked = np.zeros(len(keys) // _KEYS_PER_FILTER_WORD + 64, np.uint64)
        add_keys(self.asked, keys)
        return self

    def keys(self, hashes: Array, out: Array | None = None) -> Array:
        keys = super().keys(hashes, out)
        _zero_unasked(keys, self.filtered, self.asked)
        return keys


@kernel
def _follow_profiles(
    users: Array,
    profiles: Array,
    shown: Array,
    shown_us: Array,
    asked: Array,
    asked_us: Array,
    first: int,
) -> None:
    """Fill the profile fields that `asked` lacks from each user's earlier `shown` impressions.

    Both are in time order. `profiles[user, field]` holds the newest values of the sorted `users`.
    """
    row = 0
    for read in range(len(asked_us) + 1):
        while row < len(shown_us) and (read == len(asked_us) or shown_us[row] < asked_us[read]):
            user = _place(users, shown[USER, row])
            for field in range(profiles.shape[1] if user >= 0 else 0):
                if shown[first + field, row] != 0:
                    profiles[user, field] = shown[first + field, row]
            row += 1
        user = _place(users, asked[USER, read]) if read < len(asked_us) else -1
        for field in range(profiles.shape[1] if user >= 0 else 0):
            if asked[first + field, read] == 0:
                asked[first + field, read] = profiles[user, field]


@inline_kernel
def _place(users: Array, user: np.uint64) -> int:
    low, size = 0, len(users)
    while size > 1:
        low += size // 2 if users[low + size // 2] <= user else 0
        size -= size // 2
    return low if user != 0 and users[low] == user else -1


def _split_families(history: History, layout: CounterLayout) -> tuple[History, list[CounterLayout]]:
    """Families are independent, so each thread counts some, in its share of `counters.memory`."""
    settings = history.project.settings
    names = [name for name in settings.families if f"{name}_coec" in layout.names]
    share = settings.counters.memory.bytes // _THREADS
    # A retention checkpoint's Bloom filter would have to be rebuilt for a table of another size.
    if len(names) < _THREADS or share < MIN_TABLE_BYTES or history.log.manifest.checkpoint:
        return history, [layout] if names else []
    counters = msgspec.structs.replace(settings.counters, memory=Size(f"{share >> 10}KiB"))
    project = replace(
        history.project, settings=msgspec.structs.replace(settings, counters=counters)
    )
    layouts = [CounterLayout.of(settings, set(names[n::_THREADS])) for n in range(_THREADS)]
    return History(project, history.log), layouts


def _advance(span: Span, asked: Features, part: slice, hashes: Array, replay: Replay) -> None:
    own = [asked.names.index(name) for name in replay.layout.names]
    asked.values[own, part] = replay.advance(span, asked.times_us[part], hashes)


def _replay(
    history: History, only: Selection, asked: Features, logged: Array | None, threads: Executor
) -> None:
    """Fill in profiles and counters. Mark in `logged` the rows whose similarities the log has."""
    layout, times_us = only.layout, asked.times_us
    masks = np.bitwise_or.reduce(layout.families["fields"])
    in_families = {name for at, name in enumerate(layout.fields) if int(masks) >> at & 1}
    counted = only.fields.difference(AD_FIELDS) | in_families
    columns = {"position", *map(key_of, counted)}
    columns |= {"age" if name == "age_band" else name for name in counted}
    columns |= set() if logged is None else {"query", "ad_id", *SIMILARITY_FEATURES}
    users = np.unique(asked.hashes[USER])
    profiles = np.zeros((len(users), len(layout.fields[PROFILE_PART])), np.uint64)
    first, stop_us = 0, int(times_us[-1]) + 1
    shared, layouts = _split_families(history, layout)
    with ExitStack() as stack:
        filtered = threads.map(partial(_AskedKeys.among, hashes=asked.hashes), layouts)
        replays = [stack.enter_context(shared.replay(each)) for each in filtered]
        spans = prefetched(history.spans(layout.fields, stop_us=stop_us, columns=columns))
        for span in stack.enter_context(closing(spans)):
            part = slice(first, int(np.searchsorted(times_us, span.stop_us)))
            first, hashes, read_us = part.stop, asked.hashes[:, part].copy(), times_us[part]
            shown_us = span.impressions["time_us"].to_numpy(writable=True)
            start = PROFILE_PART.start
            _follow_profiles(users, profiles, span.hashes, shown_us, hashes, read_us, start)
            asked.hashes[:, part] = hashes
            tasks = [threads.submit(_advance, span, asked, part, hashes, each) for each in replays]
            try:
                if logged is not None:
                    rows, similarities = _logged_similarities(span, read_us, hashes)
                    logged[part][rows] = True
                    asked.values[only.computed[SIMILARITY][1], part.start + rows] = similarities
            finally:
                wait(tasks)  # no replay may be closed under its thread
            for task in tasks:
                task.result()


def _logged_similarities(span: Span, times_us: Array, hashes: Array) -> tuple[Array, Array]:
    """The asked rows with the time, query and ad of an impression, and what was logged for them."""
    asked = pl.DataFrame({"time_us": times_us, "query": hashes[QUERY], "ad": hashes[AD]})
    shown = span.impressions.select(
        "time_us", *SIMILARITY_FEATURES, query=span.hashes[QUERY], ad=span.hashes[AD]
    )
    both = asked.with_row_index().join(shown, on=asked.columns, maintain_order="right")
    return both["index"].to_numpy().astype(np.intp), both[list(SIMILARITY_FEATURES)].to_numpy().T


def learned_until_us(history: History, trained_until_us: int) -> int:
    """The newest event that a model or matrix may have seen: a click, up to a join window later."""
    window_us, newest_us = history.project.settings.join.window.us, history.log.manifest.newest_us
    return max(trained_until_us, min(trained_until_us + window_us, newest_us))


def _first_usable_row(history: History, trained_until_us: int, times_us: Array) -> int:
    return int(np.searchsorted(times_us, learned_until_us(history, trained_until_us), side="right"))


def _score_unlogged(
    history: History, texts: AdTexts, times_us: Array, logged: Array, out: Array
) -> None:
    """Each row is scored by the newest matrix older than it: the live one, or a snapshot."""
    matrix, stop = MatrixReader(history.project.matrix), len(times_us)
    vectors: WordVectors | None = matrix.current()
    while vectors is not None and not logged[:stop].all():
        until_us = vectors.trained_until_us
        first = min(_first_usable_row(history, until_us, times_us), stop)
        rows = first + np.flatnonzero(~logged[first:stop])
        scores = vectors.similarities(texts.take(rows))
        if vectors.trained_until_us == until_us:  # else the live matrix has learned meanwhile
            out[:, rows], stop, until_us = scores, first, until_us - 1
        vectors = matrix.before(until_us + 1)


def _scoring_models(
    history: History, only: Selection, times_us: Array
) -> Iterator[tuple[VersionedModel | None, int, int]]:
    """Each range of rows, with the latest model to have been live that was fitted to its past."""
    registry, stop = Registry(history.project.models), len(times_us)
    for version in registry.fallbacks() if PREDICTION in only.computed else ():
        first = _first_usable_row(history, registry.card(version).data.last_us, times_us)
        if first < stop:
            yield load_version(registry, version), first, stop
            stop = first
        if not stop:
            return
    yield None, 0, stop
