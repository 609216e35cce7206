import json
from collections import Counter
from uuid import UUID

import numpy as np
import polars as pl
import pytest

from clickloom_featurestore.catalogue.entries import USER_SALT, owner_keys
from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.log.manifest import EventCounts
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import DEAD_LETTERS
from clickloom_featurestore.log.writer import LogWriter
from clickloom_featurestore.storage.keys import hash_fields, hash_text
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.maintenance.forget import forget
from clickloom_workers.pipeline.retention_checkpoint import user_families
from tests.conftest import clickloom, wait_until, write_lines
from tests.infra.topics import kafka_settings, produce_lines
from tests.reference import AD_FIELDS, Reference, time_us
from tests.verify import assert_counters_match, logged_impressions
from tests.workers.maintenance.checks import assert_retained_history_matches
from tests.workers.maintenance.conftest import RETAINED, TIGHT, copy_of, files_holding

BARE = {"type", "timestamp", "impression_id", "position", "ad_id", *AD_FIELDS}


@pytest.fixture(scope="module")
def user(month):
    return Counter(event["user_id"] for event in month if event.get("user_id")).most_common()[0][0]


def without(month, user):
    return [
        {name: event[name] for name in BARE & event.keys()}
        if event.get("user_id") == user
        else event
        for event in month
    ]


def traces(project, whole, user):
    """The files that hold the user's hash, their profile's key, or one of their counters' keys."""
    layout = CounterLayout.of(project.settings)
    rows = logged_impressions(whole).filter(user_id=user)
    keys = layout.keys(hash_fields(rows[[0, -1]], layout.fields))[user_families(layout)]
    keys = [*keys[keys != 0], hash_text(user), *owner_keys(USER_SALT, np.array([hash_text(user)]))]
    # RocksDB may share a key's first bytes with its neighbour.
    needles = (int(key).to_bytes(8, order)[2:] for key in keys for order in ("big", "little"))
    return {path for needle in needles for path in files_holding(project, needle)}


def seen(reader, user):
    features = reader.read({"user_id": [user], "query": [""], "ad_id": [""]})
    names = ("user_impressions", "demographic_impressions")
    return [not np.isnan(features.values[features.names.index(name), 0]) for name in names]


def test_state_is_as_if_their_events_had_been_bare_and_a_replay_adds_nothing(
    whole, month, user, tmp_path
):
    project = copy_of(whole, tmp_path / "copy", TIGHT)
    bad = [{"type": "impression", "user_id": name} for name in (user, user + "0")]
    ingest(project, [write_lines(tmp_path / "bad.jsonl", [*month[:50], *bad])])
    (project.state / "training" / "checkpoint").mkdir(parents=True)
    reader = OnlineReader(project)
    assert seen(reader, user) == [True, True] and traces(project, whole, user)
    forgotten = forget(project, [user])
    assert forgotten.impressions == sum(event.get("user_id") == user for event in month)
    assert seen(reader, user) == [False, False]
    assert not traces(project, whole, user)
    assert not (project.state / "training" / "checkpoint").exists()
    with open_log(project.log) as log:
        assert log.scan(DEAD_LETTERS).collect()["seq"].to_list() == [1]
    ingest(project, [write_lines(tmp_path / "again.jsonl", month[1:])])
    before, after = logged_impressions(whole), logged_impressions(project)
    assert after["seq", "id", "click_us"].equals(before["seq", "id", "click_us"])
    theirs = (before["user_id"] == user).fill_null(False)
    assert after.filter(~theirs).equals(before.filter(~theirs))
    assert after.filter(theirs).select(pl.col("query", "user_id", "age").count()).row(0) == (0,) * 3
    reference = Reference(without(month, user), project.settings)
    assert_counters_match(project, reference, 150)
    assert_retained_history_matches(project, reference)


def test_binary_dead_letter_goes_though_a_letter_stands_before_the_id(whole, tmp_path):
    project, users = copy_of(whole, tmp_path, TIGHT), [str(UUID(int=n)) for n in (1, 2)]
    records = [b"\0\0\0\0\1" + bytes([2 * len(each)]) + each.encode() for each in users]  # Avro
    letters = pl.DataFrame({"record": records}).select(
        time_us=pl.lit(0, pl.Int64),
        **dict.fromkeys(("place", "cause", "detail"), pl.lit("")),
        record="record",
        key=pl.lit(None, pl.Binary),
    )
    with LogWriter(project.log, project.settings.fingerprint()) as writer:
        writer.commit({DEAD_LETTERS: letters}, EventCounts(rejected=2), 0, {})
    assert forget(project, users[:1]).dead_letters == 1
    with open_log(project.log) as log:
        assert log.scan(DEAD_LETTERS).collect()["record"].to_list() == records[1:]


def test_counters_of_rows_that_retention_has_dropped_go_too(retained, whole, month, user, tmp_path):
    project = copy_of(retained, tmp_path, RETAINED)
    first = next(event for event in month if event.get("user_id") == user)
    assert time_us(first["timestamp"]) < project.manifest().start_us
    assert any("base-" in str(path) for path in traces(project, whole, user))
    forget(project, [user])
    assert not traces(project, whole, user)


def test_kill_before_the_swap_changes_nothing_and_a_second_run_finishes(
    whole, user, start, tmp_path
):
    project = copy_of(whole, tmp_path, TIGHT)
    process = start(project.folder, "forget", "--user-id", user)
    wait_until(lambda: any(project.state.glob("scratch/*/state/counters/key-filter")))
    process.kill()
    process.wait()
    assert logged_impressions(project).equals(logged_impressions(whole))
    forget(project, [user])
    assert not traces(project, whole, user)


def letters(project):
    with open_log(project.log) as log:
        return log.scan(DEAD_LETTERS).collect()["record"].to_list()


def test_only_the_users_field_marks_a_dead_letter_as_theirs(make_project, month, tmp_path):
    project = make_project({"input.fields.user_id": "who.id"})
    theirs = [b'{"type": "click", "who": {"id": 1}}', b'{"user_id": "1", "query": "broken']
    others = [
        b'{"type": "impression", "position": 1, "who": {"id": "2"}, "id": 1}',
        b'{"type": "click", "position": 1}',
        b'{"user_id": "11", "position": 1, "query": "broken',
    ]
    write_lines(path := tmp_path / "events.jsonl", month[:50])
    path.write_bytes(path.read_bytes() + b"\n".join(theirs + others) + b"\n")
    ingest(project, [path])
    assert forget(project, ["1"]).dead_letters == 2
    assert letters(project) == others


def test_dry_run_counts_the_same_and_changes_nothing(whole, user, tmp_path):
    project = copy_of(whole, tmp_path, TIGHT)
    with project.writer_lock():
        found = clickloom(project.folder, "forget", "--user-id", user, "--dry-run", "--json")
    assert project.manifest() == whole.manifest() and seen(OnlineReader(project), user)[0]
    assert json.loads(found.stdout) == forget(project, [user])._asdict()


def test_their_dead_letters_do_not_come_back_when_the_topic_is_read_again(
    make_project, month, broker
):
    topic = broker.create_topic(1)
    project = make_project(kafka_settings(broker, topic, topic))
    bad = [{"type": "impression", "user_id": name} for name in ("gone", "stays")]
    produce_lines(broker, ((topic, json.dumps(each).encode()) for each in [*month[:50], *bad]))
    clickloom(project.folder, "worker", "--until-caught-up")
    forget(project, ["gone"])
    clickloom(project.folder, "worker", "--until-caught-up", "--reset-offsets")
    assert [json.loads(each)["user_id"] for each in letters(project)] == ["stays", "stays"]
