"""Counting the whole log again, into a new store."""

from pathlib import Path

from clickloom_featurestore.counters.counting import Counters
from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.log.tables import CLICKS, IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.store import EntryStore
from clickloom_workers.runtime.progress import OnProgress, ignore_progress


def recount(project: Project, folder: Path, on_progress: OnProgress = ignore_progress) -> None:
    layout, memory = CounterLayout.of(project.settings), project.settings.counters.memory.bytes
    with open_history(project) as history:
        manifest, done = history.log.manifest, 0
        with history.resume(layout, folder, keep=True) as replay:
            for span in history.spans(layout.fields, stop_us=manifest.newest_us + 1):
                replay.count(span)
                on_progress(done := done + len(span.impressions), manifest.event_counts.impressions)
    with EntryStore(folder, memory, most_entries=1) as store:
        Counters(layout, store).advance_clock(manifest.newest_us)
        store.advance(manifest.ends(IMPRESSIONS, CLICKS))
