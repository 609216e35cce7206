"""The join: from decoded events to facts, each impression once and complete."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from msgspec.structs import replace

from clickloom_featurestore.catalogue.texts import TextStore
from clickloom_featurestore.catalogue.writer import CatalogueWriter
from clickloom_featurestore.log.manifest import EventCounts, require_texts
from clickloom_featurestore.log.redo import redo
from clickloom_featurestore.log.stream_time import StreamClock
from clickloom_featurestore.log.tables import CATALOGUE, CATALOGUE_REDO, JOIN_REDO, UNJOINED
from clickloom_featurestore.log.writer import LogWriter
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.families import USER, hashed_fields, text_fields
from clickloom_featurestore.storage.keys import hash_fields
from clickloom_featurestore.storage.signals import shared_folder
from clickloom_featurestore.storage.store import EntryStore
from clickloom_models.jit import Array
from clickloom_workers.events.batch import Kind, rows_of
from clickloom_workers.pipeline.join_state import JoinState, Window

# A key of the catalogue's position: it has the fields of the impressions stamped up to this time.
LEARNED_UNTIL_US = "shown_us"


@dataclass(frozen=True, slots=True)
class Facts:
    impressions: pl.DataFrame
    hashes: Array  # of the impressions, [field, row]
    clicks: pl.DataFrame
    rest: dict[str, pl.DataFrame]  # the rows of the log's other tables
    event_counts: EventCounts


class Join:
    """Its stores change before the commit, which must therefore follow each call to `join`."""

    def __init__(
        self, project: Project, writer: LogWriter, resources: ExitStack, most_events: int | None
    ) -> None:
        settings, self._writer = project.settings, writer
        self._fields = hashed_fields(settings.attributes)
        self._columns = ["time_us", "id", "position", *text_fields(settings.attributes)]
        memory, shared = settings.join.table_bytes, shared_folder(settings.counters.shared_folder)
        entries_each = len(self._fields)  # no event needs more, in either store
        most_entries = None if most_events is None else most_events * entries_each
        self.clock = StreamClock(writer.manifest, settings)
        self._stores: dict[str, EntryStore] = {}
        resources.callback(self._trim_redo)  # runs once the stores below have flushed and closed
        open_store, ends = partial(EntryStore, most_entries=most_entries), writer.manifest.ends
        join_state = resources.enter_context(
            open_store(project.join_state, memory, log_end=ends(JOIN_REDO))
        )
        catalogue = resources.enter_context(
            open_store(project.catalogue, memory, shared=shared, log_end=ends(CATALOGUE_REDO))
        )
        texts = resources.enter_context(closing(TextStore(project.catalogue)))
        require_texts(texts.path, texts.position, writer.manifest)
        self._join_state = JoinState(
            join_state, Window(-settings.join.skew.us, settings.join.window.us)
        )
        self._catalogue = CatalogueWriter(catalogue, texts)
        self._stores = {JOIN_REDO: join_state, CATALOGUE_REDO: catalogue}
        for table, store in self._stores.items():
            redo(store, writer.log, table)
        self._shown_us = catalogue.position.get(LEARNED_UNTIL_US, self.clock.shown_us)
        self._waiting_us = self._shown_us + 1  # no outlier is earlier

    @property
    def is_behind_clock(self) -> bool:
        return self._shown_us != self.clock.shown_us

    @property
    def stores(self) -> tuple[EntryStore, EntryStore]:
        return self._join_state.store, self._catalogue.store

    def join(self, events: pl.DataFrame, horizons_us: Array) -> Facts:
        """Take at most `batch_limit` events."""
        entered = self._join_state.enter(events, horizons_us)
        is_ad = events["kind"].to_numpy() == Kind.AD
        kept = is_ad | (entered.ids != 0)
        shown = events[self._columns]
        shown.replace_column(self._columns.index("id"), pl.Series("id", entered.ids))
        shown = rows_of(shown, np.flatnonzero(kept))
        hashes = hash_fields(shown, self._fields)
        before_us = self._shown_us
        is_new = ~is_ad[kept]
        new = shown if is_new.all() else shown.filter(is_new)
        self.clock.add_impressions(new, hashes[USER][is_new])
        self.clock.add_clicks(
            *(entered.clicks[name].to_numpy() for name in ("time_us", "click_us"))
        )
        self.clock.advance(self._writer.manifest)
        after_us, images = self.clock.shown_us, []
        if not before_us <= after_us < self._waiting_us:
            images = list(self._catalogue.follow(self._writer, before_us, after_us))
        self._shown_us, self._waiting_us = after_us, self.clock.waiting_us
        log = self._writer.log  # as `follow` left it
        shown, changes, changed = self._catalogue.resolve(shown, hashes, log, before_us, after_us)
        if is_ad.any():
            shown, hashes = shown.filter(is_new), np.compress(is_new, hashes, axis=1)
        rest = {
            CATALOGUE: changes,
            UNJOINED: entered.unjoined,
            JOIN_REDO: entered.redo,
            CATALOGUE_REDO: pl.concat([*images, changed]),
        }
        event_counts = replace(entered.event_counts, ads=int(is_ad.sum()))
        return Facts(shown, hashes, entered.clicks, rest, event_counts)

    def settle(self) -> None:
        """Call after each commit, and now and then when idle."""
        self._catalogue.store.advance({LEARNED_UNTIL_US: self._shown_us})
        for table, store in self._stores.items():
            store.advance(self._writer.manifest.ends(table))
            store.flush_if_due()
        self._trim_redo()

    def _trim_redo(self) -> None:
        for table, store in self._stores.items():
            self._writer.drop_before(table, store.flushed_position.get(table, 0))
