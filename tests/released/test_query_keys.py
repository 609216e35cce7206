"""State in which 0.2.0 counted the spellings of a query apart.

The archive has two projects with the same events. In `retained`, retention has dropped over half.
"""

import json
import shutil
import tarfile
from pathlib import Path

import polars as pl
import pytest

from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage import swap
from clickloom_featurestore.storage.keys import hash_fields
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.lookup import lookup
from clickloom_workers.jobs.migrate import migrate_project
from clickloom_workers.maintenance import migrate
from clickloom_workers.maintenance.backup import backup, restore
from clickloom_workers.maintenance.forget import forget
from clickloom_workers.maintenance.rebuild import rebuild
from clickloom_workers.maintenance.verify import verify
from clickloom_workers.pipeline.retention_checkpoint import (
    clone_checkpoint,
    open_owners,
    owner_entries,
)
from clickloom_workers.training.checkpoint import _fingerprint
from tests.conftest import read_events, write_lines
from tests.reference import Reference
from tests.released.test_state import unpacked
from tests.verify import assert_counters_match, assert_history_matches, logged_impressions

DROPPED = "kid\u2019s watch"  # in `retained`, no row with it is left


@pytest.fixture(params=["whole", "retained"])
def project(request, tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1-query-forms.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return Project.open(tmp_path / request.param)


def assert_as_ingested_afresh(project, more=()):
    events = [*read_events(project.folder / "events.jsonl"), *more]
    if project.manifest().checkpoint:
        events = [each | {"query": ""} if each.get("query") == DROPPED else each for each in events]
    else:
        assert_history_matches(project, Reference(events, project.settings), every=1)
    assert_counters_match(project, Reference(events, project.settings))
    assert not verify(project)


def back_up_and_restore(project):
    backup(project, project.folder / "backup")
    shutil.rmtree(project.state)
    restore(project, project.folder / "backup")


@pytest.mark.parametrize("upgrade", [migrate_project, rebuild, back_up_and_restore])
def test_spellings_of_a_query_are_counted_together_after_an_upgrade(project, upgrade):
    assert bool(project.manifest().checkpoint) == (project.folder.name == "retained")
    upgrade(project)
    assert_as_ingested_afresh(project)


def test_impression_and_click_that_waited_through_the_migration_join(project):
    late = {"impression_id": "unclicked", "timestamp": "2026-03-02T18:01:00Z"}
    shown = {"impression_id": "awaited", "query": "\u0130stanbul otel", "ad_id": "a1"}
    more = [late | {"type": "click"}, late | shown | {"type": "impression", "position": 1}]
    assert ingest(project, [write_lines(project.folder / "more.jsonl", more)]).added.clicks == 2
    assert_as_ingested_afresh(project, more)


@pytest.mark.parametrize(
    ("module", "step", "format"),
    [(migrate, "recount", 1), (migrate, "replace_state", 1), (swap, "finish_swap", 2)],
)
def test_interrupted_migration_leaves_old_or_new_state(project, monkeypatch, module, step, format):
    def fail(*_):
        raise KeyboardInterrupt

    before = project.manifest()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, step, fail)
        migrate_project(project)
    if format == 1:
        assert project.manifest() == before and not verify(project)
    else:
        assert_as_ingested_afresh(project)
    assert migrate_project(project) == (format, 2)
    assert_as_ingested_afresh(project)


def test_counters_under_old_keys_are_refused_to_readers(project):
    with pytest.raises(ClickloomError, match="clickloom migrate"):
        lookup(project, {"query": "men's watch"})
    if project.manifest().checkpoint:
        with open_history(project) as history, pytest.raises(ClickloomError, match="migrate"):
            next(history.logged())
    else:
        events = read_events(project.folder / "events.jsonl")
        assert_history_matches(project, Reference(events, project.settings))


@pytest.mark.parametrize("project", ["retained"], indirect=True)
def test_checkpoint_knows_whose_its_new_keys_are(project):
    migrate_project(project)
    checkpoint, layout = project.manifest().checkpoint, CounterLayout.of(project.settings)
    counted = logged_impressions(project).filter(pl.col("time_us") < checkpoint.time_us)
    wanted = owner_entries(layout, hash_fields(counted, layout.fields))
    with open_owners(clone_checkpoint(project.log, checkpoint)) as owners:
        assert owners.fetch(wanted["key"])["first"].tolist() == wanted["first"].tolist() != []


def test_forget_migrates_too(project):
    forget(project, ["u1"])
    found = [
        lookup(project, {"query": "men's watch", "user_id": user}).features["user_query_clicks"]
        for user in ("u0", "u1")
    ]
    assert found[0] > 0 and found[1] is None and not verify(project)


def test_training_checkpoint_from_before_the_migration_is_not_used(project):
    before = _fingerprint(project)
    migrate_project(project)
    assert _fingerprint(project) != before


def test_recount_keeps_the_model_and_the_matrix(tmp_path, monkeypatch):
    project = unpacked("format-1-by-0.2.0", tmp_path)
    asked = json.loads((tmp_path / "answers.json").read_text())["asked"]
    before = lookup(project, asked)
    monkeypatch.setattr(migrate, "has_changed_queries", lambda _: True)
    migrate_project(project)
    after = lookup(project, asked)
    assert after.features == pytest.approx(before.features)
    assert after.click_probability == pytest.approx(before.click_probability)


def test_log_with_no_such_query_is_not_counted_again(tmp_path, monkeypatch):
    monkeypatch.delattr(migrate, "recount")
    assert migrate_project(unpacked("format-1-by-0.2.0", tmp_path)) == (1, 2)
