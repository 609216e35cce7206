import gzip
import json
import time
from datetime import datetime

import pytest
from confluent_kafka import Producer

from clickloom_models.errors import ClickloomError
from clickloom_workers.simulator import traffic
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import Counts, produce_events, write_events
from tests.infra.topics import read_topic


@pytest.fixture
def market(monkeypatch):
    monkeypatch.setattr(traffic, "_CHUNK_IMPRESSIONS", 1000)
    return Market(3000, seed=1, days=1)


def written(market, path, **options):
    write_events(market, path, **options)
    return [json.loads(line) for line in path.read_text().splitlines()]


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def producer_for(broker, **settings):
    return Producer({"bootstrap.servers": broker.bootstrap_servers, **settings})


def test_file_holds_every_event_in_time_order_and_no_label(market, tmp_path):
    events = written(market, tmp_path / "log.jsonl")
    rows = [row for chunk in market.chunks() for row in chunk.impressions.to_dicts()]
    clicks = {row["impression_id"]: row.pop("click_timestamp") for row in rows}
    for row in rows:
        del row["true_probability"]
    for event in events:
        event["timestamp"] = datetime.fromisoformat(event["timestamp"])
    assert events == sorted(events, key=lambda event: event["timestamp"])
    assert of_type(events, "impression") == [{"type": "impression", **row} for row in rows]
    assert {click["impression_id"]: click["timestamp"] for click in of_type(events, "click")} == {
        identity: moment for identity, moment in clicks.items() if moment
    }


def test_gz_name_gives_the_same_lines_compressed(market, tmp_path):
    events = written(market, tmp_path / "log.jsonl")
    counts = write_events(market, tmp_path / "log.jsonl.gz")
    assert counts == Counts(3000, len(of_type(events, "click")))
    unpacked = gzip.decompress((tmp_path / "log.jsonl.gz").read_bytes())
    assert unpacked == (tmp_path / "log.jsonl").read_bytes()


def test_requests_layout_expands_to_the_impressions_layout(market, tmp_path):
    flat = written(market, tmp_path / "flat.jsonl", truth=True)
    catalogue, impressions, clicks = {}, [], []
    for event in written(market, tmp_path / "pages.jsonl", truth=True, layout="requests"):
        if event["type"] == "ad":
            assert catalogue.setdefault(event["ad_id"], event) is event
        elif event["type"] == "click":
            clicks.append((event["request_id"], event["ad_id"], event["timestamp"]))
        else:
            for position, ad in enumerate(event.pop("ads"), 1):
                assert set(ad) == {"ad_id", "true_probability"}
                shown = {"type": "impression", "position": position}
                impressions.append(catalogue[ad["ad_id"]] | event | ad | shown)
    by_id = {row.pop("impression_id"): row for row in of_type(flat, "impression")}
    assert impressions == list(by_id.values())
    assert clicks == [
        (row["request_id"], row["ad_id"], click["timestamp"])
        for click in of_type(flat, "click")
        for row in [by_id[click["impression_id"]]]
    ]


def test_unwritable_path_is_a_clear_error(market, tmp_path):
    with pytest.raises(ClickloomError, match="Cannot write"):
        write_events(market, tmp_path / "missing" / "log.jsonl")


def test_kafka_gets_the_files_events_even_through_a_small_queue(market, broker, tmp_path):
    topics = {kind: broker.create_topic(1) for kind in ("impression", "click")}
    producer = producer_for(broker, **{"queue.buffering.max.messages": 500})
    counts = produce_events(market, producer, *topics.values())
    events = written(market, tmp_path / "log.jsonl")
    assert counts == Counts(3000, len(of_type(events, "click")))
    for kind, topic in topics.items():
        assert [json.loads(value) for value in read_topic(broker, topic)] == of_type(events, kind)


def test_live_traffic_is_paced_and_stamped_with_the_wall_clock(market, broker, monkeypatch):
    monkeypatch.setattr(traffic, "_click_delays_ms", lambda rng, n: rng.integers(1, 300, n))
    topic = broker.create_topic(1)
    before = time.time()
    counts = produce_events(market, producer_for(broker), topic, topic, rate=3000)
    after = time.time()
    events = [json.loads(value) for value in read_topic(broker, topic)]
    times = [datetime.fromisoformat(event["timestamp"]).timestamp() for event in events]
    assert times == sorted(times)
    assert before - 0.001 <= times[0] and times[-1] <= after
    assert times[-1] - times[0] == pytest.approx(1, abs=0.01)
    assert counts == Counts(3000, len(of_type(events, "click"))) and counts.clicks > 100


def test_events_that_kafka_refuses_are_an_error(broker):
    topic = broker.create_topic(1, max_message_bytes=100)
    with pytest.raises(ClickloomError, match="did not take"):
        produce_events(Market(5), producer_for(broker), topic, topic)
