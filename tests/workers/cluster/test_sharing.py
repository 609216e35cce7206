"""The matrix and the models, as replicas share them."""

import json
import shutil
import signal
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from threading import Event, Thread

import numpy as np
import polars as pl
import psutil
import pytest

from clickloom_featurestore.embedding import snapshots
from clickloom_featurestore.embedding.feed import MatrixFeed
from clickloom_featurestore.embedding.matrix import MatrixReader, MatrixWriter
from clickloom_featurestore.embedding.snapshot_index import list_snapshots
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.registry.live_model import LiveModel
from clickloom_featurestore.registry.registry import DataRange, Listing, Registry
from clickloom_models.click.options import ModelOptions
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.embedding.state import PER_WORD
from clickloom_models.errors import ClickloomError
from clickloom_models.text.tokens import AdTexts
from clickloom_workers.cluster import shared_models
from clickloom_workers.cluster.background import in_background
from clickloom_workers.cluster.compacted import CompactedTopic
from clickloom_workers.cluster.hogwild import Hogwild
from clickloom_workers.cluster.membership import Membership
from clickloom_workers.cluster.registry_replica import merge
from clickloom_workers.cluster.topics import Names, ensure_topics
from clickloom_workers.jobs.ingest import ingest
from tests.conftest import new_project, wait_until, write_lines
from tests.infra.topics import kafka_settings, produce_lines
from tests.models.click.fitting import fit_click_model
from tests.models.click.market import market
from tests.verify import logged_impressions
from tests.workers.cluster.hosts import Host

# A message holds 54 of these rows, so the ring has 19 keys.
WIDE = EmbeddingOptions(capacity=512, dimension=1024, optimizer="rda", min_count=1)


@pytest.fixture
def settings(broker):
    topic = broker.create_topic()
    return kafka_settings(broker, topic, topic) | {"cluster.name": topic, "cluster.timeout": "3s"}


@pytest.fixture
def resources():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def writer(tmp_path, resources):
    return lambda name, options=WIDE: resources.enter_context(
        closing(MatrixWriter(tmp_path / name, options))
    )


def texts_of(words):
    words = [f"w{word}" for word in words]
    return AdTexts.of_frame(pl.DataFrame({"query": words, "title": words[::-1]}))


def train(matrix, words, time_us):
    rows = len(words)
    clicked, positions = np.arange(rows) % 2 == 0, np.ones(rows, np.int32)
    matrix.train(texts_of(words), clicked, positions, np.full(rows, time_us))
    matrix.cursor += rows


def rows_of(vectors):
    arrays = (getattr(vectors.state, name)[: len(vectors)] for name in PER_WORD)
    return [array.tobytes() for array in (*arrays, vectors.state.shared)]


def test_newest_message_of_each_key_is_the_matrix_though_rows_change_hands(writer):
    leader, follower, newcomer = writer("leader"), writer("follower"), writer("newcomer")
    sending, following, kept, sent = MatrixFeed(leader), MatrixFeed(follower), {}, 0
    chance, every_word = np.random.default_rng(0), texts_of(range(1500))
    for step in range(1, 16):
        train(leader, chance.choice(1500, 120), step)
        messages = list(sending.changes())
        following.apply([value for _, value in messages])
        assert rows_of(follower.model) == rows_of(leader.model)
        for key, value in messages:
            kept.pop(key, None)
            kept[key], sent = value, sent + 1
    MatrixFeed(newcomer).apply(kept.values())
    assert len(leader.model) == 512 and len(kept) == 19 < sent / 3
    assert max(map(len, kept.values())) < 1_000_000
    for replica in (follower, newcomer):
        assert rows_of(replica.model) == rows_of(leader.model)
        assert (replica.cursor, replica.trained_until_us) == (1800, 15)
        np.testing.assert_array_equal(*(m.similarities(every_word) for m in (replica, leader)))
    assert not list(sending.changes()) and not list(following.changes())


def test_deposed_leader_drops_what_it_never_sent_but_not_its_time(writer):
    deposed, other = writer("deposed"), writer("other")
    train(deposed, range(40), 1)
    stream = [value for _, value in MatrixFeed(deposed).changes()]
    train(deposed, range(20, 90), 2)
    for matrix in (deposed, other):
        MatrixFeed(matrix).apply(stream)
    assert rows_of(deposed.model) == rows_of(other.model)
    assert (deposed.cursor, deposed.trained_until_us) == (40, 2)
    assert np.isnan(deposed.similarities(texts_of(range(40, 90)))).all()


def test_founding_matrix_survives_a_first_publication_that_is_cut_short(writer):
    founder, newcomer = writer("founder"), writer("newcomer")
    train(founder, range(300), 1)
    before, stream = rows_of(founder.model), list(islice(MatrixFeed(founder).changes(), 2))
    feed = MatrixFeed(founder)
    feed.apply([value for _, value in stream])
    MatrixFeed(newcomer).apply([value for _, value in (*stream, *feed.changes())])
    assert rows_of(newcomer.model) == before and newcomer.cursor == 300


def test_follower_with_other_embedding_settings_is_refused(writer):
    leader, follower = writer("leader"), writer("follower", EmbeddingOptions())
    train(leader, range(4), 1)
    with pytest.raises(ClickloomError, match="dimension = 1024"):
        MatrixFeed(follower).apply([value for _, value in MatrixFeed(leader).changes()])


def test_worker_killed_in_a_batch_is_replaced_and_its_rows_are_still_learned(
    make_project, market_file, resources
):
    project = make_project()
    ingest(project, [market_file])
    alone = MatrixReader(project.matrix).current()
    shutil.rmtree(project.matrix)
    matrix = resources.enter_context(
        closing(MatrixWriter(project.matrix, project.settings.embedding))
    )
    others = set(psutil.Process().children())
    hogwild = Hogwild(project, matrix, 2, Event(), resources)

    def helpers():
        children = set(psutil.Process().children()) - others
        alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
        return {child for child in alive if "spawn_main" in " ".join(child.cmdline())}

    def mapping():
        return [h for h in helpers() if any("live.matrix" in m.path for m in h.memory_maps())]

    training = Thread(target=hogwild.train, args=(12_000, ()), daemon=True)
    training.start()
    victim = wait_until(mapping, every_s=0.005)[0]
    victim.kill()
    assert matrix.cursor == 0
    training.join(180)
    assert matrix.cursor == 12_000 and matrix.trained_until_us == alone.trained_until_us
    wait_until(lambda: len(helpers() - {victim}) == 2)
    state, used = matrix.model.state, len(matrix.model)
    assert np.isfinite(state.vectors[:used]).all() and len(set(state.words[:used])) == used
    assert len(np.intersect1d(state.words[:used], alone.state.words)) > 0.97 * len(alone)
    assert matrix.model.neighbors(alone.spell(0), 1)[0][0] == alone.spell(0)


BASE = Listing({1: "a", 2: "b"}, 2, (1, 2))
THEIRS = Listing({1: "a", 2: "b", 3: "c"}, 3, (1, 2, 3))
BOTH = THEIRS.ids | {4: "d"}
PUBLISHED = Listing(BASE.ids | {3: "d"}, 3, (1, 2, 3))


@pytest.mark.parametrize(
    ("ours", "theirs", "merged"),
    [
        (BASE, THEIRS, THEIRS),
        (PUBLISHED, THEIRS, Listing(BOTH, 4, (1, 2, 3, 4))),
        (PUBLISHED, Listing(THEIRS.ids, 3, (1,), True), Listing(BOTH, 4, (1,), True)),
        (Listing(BASE.ids, 2, (1,)), THEIRS, Listing(THEIRS.ids, 3, (1,))),
        (Listing(BASE.ids, 2, (1, 2), True), THEIRS, Listing(THEIRS.ids, 3, (1, 2), True)),
        (Listing({2: "b"}, 2, (2,)), THEIRS, Listing({2: "b", 3: "c"}, 3, (2, 3))),
        (
            Listing(BASE.ids, 2, (1,)),
            Listing({3: "c"}, 3, (3,)),
            Listing({1: "a", 3: "c"}, 3, (1,)),
        ),
    ],
    ids=["idle", "publish", "publish under a pin", "rollback", "pin", "prune", "back to pruned"],
)
def test_change_made_beside_another_hosts_is_merged_once(ours, theirs, merged):
    assert merge(BASE, ours, theirs) == merged == merge(BASE, ours, merged)


def test_models_converge_when_hosts_publish_at_once_and_the_topic_stays_bounded(
    make_project, settings, resources, monkeypatch
):
    monkeypatch.setattr(shared_models, "_PART_BYTES", 1000)
    model, stop = fit_click_model(*market(300)[:2], ModelOptions(), top_only=False), Event()
    projects = [make_project(settings) for _ in range(3)]
    first, second, late = (Registry(project.models) for project in projects)
    readers = [LiveModel(project.models) for project in projects]

    def publish(registry, bias):
        data = DataRange(first_us=1, last_us=2, rows=300, clicks=60)
        return registry.publish(replace(model, bias=bias), data=data, metrics={}, settings={})

    def serving(count):
        return {(live := r.current()) and (live.version, live.model.bias) for r in readers[:count]}

    ensure_topics(projects[0].settings, stop)
    publish(first, 1.0)
    with ExitStack() as running:
        for project in projects[:2]:
            running.enter_context(in_background(stop, shared_models.share_models, project, stop))
        wait_until(lambda: serving(2) == {(1, 1.0)})
    assert publish(first, 2.0) == publish(second, 3.0) == 2
    wait_until(lambda: serving(2) == {(2, 2.0), (2, 3.0)})
    stop.clear()
    for project in projects[:2]:
        resources.enter_context(in_background(stop, shared_models.share_models, project, stop))
    wait_until(lambda: serving(2) in ({(3, 2.0)}, {(3, 3.0)}))
    second.rollback()
    wait_until(lambda: serving(2) == {(2, 5.0 - first.load(3).bias)})
    first.pin()
    wait_until(second.pinned)
    publish(second, 4.0), publish(second, 5.0), second.prune(1)
    wait_until(lambda: first.versions() == [1, 2, 5])
    resources.enter_context(in_background(stop, shared_models.share_models, projects[2], stop))
    wait_until(lambda: late.versions() == [1, 2, 5] and len(serving(3)) == 1)
    assert late.pinned() and late.live_version() == 2 and late.card(5) == second.card(5)
    shared = projects[0].settings
    with closing(CompactedTopic(shared, Names.of(shared).models, stop)) as topic:
        keys = [key for key, value in wait_until(topic.read).items() if value]
    assert len({key.split(b"/")[0] for key in keys}) == 3 + 1 < len(keys)


def test_writer_is_fenced_by_a_later_claim_and_by_losing_its_place(tmp_path, settings, resources):
    settings, stop = new_project(tmp_path, settings).settings, Event()
    ensure_topics(settings, stop)
    name = Names.of(settings).matrix
    old, new = (
        resources.enter_context(closing(CompactedTopic(settings, name, stop))) for _ in "ab"
    )
    with closing(Membership(settings, name, {name})) as member:
        wait_until(lambda: member.changed() and member.partitions)
        wait_until(lambda: old.claim() is not None)
        assert old.write([(b"1", b"held")], member.proof)
        assert new.claim() == {b"1": b"held"}
        assert not old.write([(b"2", b"fenced")], member.proof)
    assert old.claim() is not None and not old.write([(b"3", b"deposed")], member.proof)
    assert new.claim() == {}


def test_matrix_is_carried_over_followed_and_taken_over_without_a_row_lost(
    tmp_path, broker, settings, market_events, resources
):
    settings |= {"embedding.min_count": 1, "join.lateness": "0s"}
    topic, third = settings["cluster.name"], len(market_events) // 3
    leader = Host(tmp_path / "leader", settings, "--role", "embed", "--processes", "2")
    store = Host(tmp_path / "store", settings, "--role", "store", "--role", "join")
    heir = Host(tmp_path / "heir", settings, "--role", "embed")
    ingest(leader.project, [write_lines(tmp_path / "first.jsonl", market_events[:third])])
    carried = rows_of(MatrixReader(leader.project.matrix).current())
    for host in (store, heir):
        shutil.copytree(leader.project.state, host.project.state)
        shutil.rmtree(host.project.matrix)
    for host in (leader, store, heir):
        resources.callback(host.kill)

    def matrix(host):
        host.assert_running()
        return MatrixReader(host.project.matrix).current()

    def send(events, then):
        until_us = matrix(store).trained_until_us
        produce_lines(broker, [(topic, json.dumps(event)) for event in events])
        wait_until(lambda: matrix(store).trained_until_us > until_us, every_s=0.2)
        wait_until(lambda: rows_of(matrix(store)) == rows_of(matrix(then)), every_s=0.2)

    leader.start(), store.start()
    wait_until(lambda: rows_of(matrix(store)) == carried, every_s=0.2)
    send(market_events[third : 2 * third], then=leader)
    leader.signal(signal.SIGSTOP)
    heir.start()  # its log is behind the cursor, and it has no matrix
    send(market_events[2 * third :], then=heir)
    wait_until(lambda: store.event_counts.impressions == 12_000)
    late_us = logged_impressions(store.project)["time_us"].sort()[9500]
    wait_until(lambda: matrix(store).trained_until_us >= late_us, every_s=0.2)
    leader.signal(signal.SIGCONT)
    wait_until(
        lambda: len({str(rows_of(matrix(h))) for h in (leader, store, heir)}) == 1, every_s=0.5
    )
    for host in (leader, store, heir):
        started_s = time.monotonic()
        host.stop()
        assert time.monotonic() < started_s + 15 and "Traceback" not in host.errors

    saved = list_snapshots(store.project.matrix)[-1]
    cursor, vectors = int(snapshots.read(saved).arrays["cursor"][0]), snapshots.vectors(saved)
    learned = logged_impressions(store.project).sort("seq").head(cursor)
    assert cursor > 9000 and read_labels(store.project).closed_us > learned["time_us"].max()
    assert vectors.trained_until_us == learned["time_us"].max()
    texts = AdTexts.of_frame(learned)
    tokens = [column.words.tokens[:, 0] for column in (texts.query, texts.title, texts.description)]
    assert set(np.concatenate(tokens)) == set(vectors.state.words)
