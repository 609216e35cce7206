"""A broker's bug can drop a batch whose offsets it committed. Here the sender drops it."""

import json
from contextlib import closing
from threading import Event

import pytest

from clickloom_featurestore.log.manifest import Manifest
from clickloom_models.errors import ClickloomError
from clickloom_workers.cluster import relay
from clickloom_workers.cluster.group import reset_group
from clickloom_workers.cluster.origin import find_origin
from clickloom_workers.cluster.replica import ReplicaSource
from clickloom_workers.cluster.replica_state import replica_state
from clickloom_workers.cluster.topics import ensure_topics
from tests.conftest import wait_until
from tests.infra.topics import kafka_settings, produce_lines

FIELDS = {"type": "impression", "timestamp": 1772359200, "ad_id": "a", "position": 1}


def test_replica_counts_what_was_lost_until_the_input_is_read_again(
    broker, make_project, monkeypatch
):
    topic, stop, seen, sources, dropped = broker.create_topic(1), Event(), set(), {}, []
    settings = make_project(kafka_settings(broker, topic, topic) | {"cluster.name": topic}).settings
    ensure_topics(settings, stop)
    origin = find_origin(settings, stop, Manifest())

    def send(*numbers):
        produce_lines(broker, [(topic, json.dumps(FIELDS | {"impression_id": n})) for n in numbers])

    def lost_once_seen(name):
        """With a join worker and a replica that have both just started."""

        def step():
            sender.step(stop)
            batch = next(batches)
            seen.update(batch.events["impression_id"])
            sources.update(batch.progress)
            return name in seen

        with (
            closing(relay.Relay(settings, origin, None)) as sender,
            closing(ReplicaSource(settings, Manifest(sources=sources), origin)) as replica,
        ):
            batches = replica.batches(stop)
            wait_until(step)
            with pytest.raises(ClickloomError, match="Stop the other join workers"):
                reset_group(settings)
        return replica_state(Manifest(sources=sources)).lost

    send("a")
    assert lost_once_seen("a") == {}
    send("b")
    assert lost_once_seen("b") == {}
    send("c", "d")
    with monkeypatch.context() as patch, closing(relay.Relay(settings, origin, None)) as sender:
        patch.setattr(relay, "pack", lambda batch, *_: dropped.extend(batch.events["ad_id"]) or [])
        wait_until(lambda: sender.step(stop) or len(dropped) == 2)
    send("e")
    assert lost_once_seen("e") == {f"{topic}/0": 2} and "c" not in seen
    reset_group(settings)
    assert lost_once_seen("d") == {} and seen == set("abcde")
