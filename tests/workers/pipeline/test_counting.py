"""Counters, log and history against the plain reference."""

import random

import pytest

from clickloom_featurestore.storage.hash_table import ENTRY
from clickloom_workers.events.messages import MessageDecoder
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.pipeline.pipeline import open_pipeline
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events
from tests.conftest import read_events, write_lines
from tests.reference import Reference
from tests.verify import assert_counters_match, assert_history_matches, assert_log_matches


def assert_all_match(project, events):
    reference = Reference(events, project.settings)
    assert_log_matches(project, reference)
    assert_counters_match(project, reference)
    assert_history_matches(project, reference, every=101)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"preset": "paper"},
        {"counters.half_life": "6h", "counters.positions": [1, 3], "join.window": "20s"},
    ],
    ids=["default", "paper", "short"],
)
def test_counters_log_and_history_equal_the_reference(
    make_project, market_file, market_events, settings
):
    project = make_project(settings)
    ingest(project, [market_file])
    assert_all_match(project, market_events)


def test_a_table_a_tenth_of_the_state_gives_the_same(make_project, market_file, market_events):
    project = make_project({"counters.memory": "256KiB", "join.memory": "1MiB"})
    reference = Reference(market_events, project.settings)
    rows, families = reference.impressions, reference.families
    entries = {(reference.key(name, row), row["position"]) for row in rows for name in families}
    assert len(entries) * ENTRY.itemsize > 10 * project.settings.counters.memory.bytes
    lines = market_file.read_bytes().splitlines()
    with project.writer_lock(), open_pipeline(project) as pipeline:
        pipeline.process(MessageDecoder(project.settings).decode(lines, str, None))
        pipeline.drain()
        assert_counters_match(project, reference)  # live: the table, and RocksDB for the evicted
    assert_all_match(project, market_events)


def test_pages_completed_from_the_catalogue_equal_the_reference(make_project, tmp_path):
    write_events(Market(5000, seed=3), tmp_path / "pages.jsonl.gz", layout="requests")
    project = make_project()
    ingest(project, [tmp_path / "pages.jsonl.gz"])
    assert_all_match(project, read_events(tmp_path / "pages.jsonl.gz"))


def test_shuffled_events_in_several_runs_give_the_same(make_project, market_events, tmp_path):
    events = random.Random(1).sample(market_events, len(market_events))
    project, whole = make_project(), make_project()
    for part in range(3):
        ingest(project, [write_lines(tmp_path / f"{part}.jsonl", events[part::3])])
    assert_all_match(project, market_events)
    ingest(whole, [write_lines(tmp_path / "whole.jsonl", market_events)])
    assert project.manifest().event_counts == whole.manifest().event_counts


def test_history_is_the_same_across_many_spans(
    make_project, market_file, market_events, monkeypatch
):
    monkeypatch.setattr("clickloom_featurestore.features.history._SLICE_ROWS", 256)
    project = make_project({"join.window": "2d"})
    ingest(project, [market_file])
    assert_history_matches(project, Reference(market_events, project.settings))
