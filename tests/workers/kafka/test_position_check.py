from threading import Event

import pytest

from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.dead_letters import replay_dead_letters
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.worker import run_worker
from clickloom_workers.kafka.source import KafkaSource
from tests.conftest import wait_until, write_lines
from tests.workers.kafka.streams import Stream, shown


def pages(numbers, top):
    return [shown(number, position=top + number % 3, type="impression") for number in numbers]


def zeros(count):
    return [shown(f"zero{number}", position=0) for number in range(count)]


def logged_positions(project):
    with open_log(project.log) as log:
        return dict(log.scan(IMPRESSIONS).select("impression_id", "position").collect().rows())


def test_burst_of_records_at_position_0_does_not_stop_a_new_worker(stream):
    stream.send(zeros(25) + pages(range(30), top=1))
    stream.read_until(
        lambda event_counts: (event_counts.impressions, event_counts.rejected) == (30, 25)
    )


def test_long_burst_between_good_records_does_not_stop_a_worker(broker, tmp_path):
    stream = Stream(broker, tmp_path, partitions=1)
    stream.send(pages(range(90), top=1) + zeros(600) + pages(range(90, 180), top=1))
    assert run_worker(stream.project, Event(), until_caught_up=True).impressions == 180


def test_burst_that_ends_the_topic_or_a_steady_few_do_not_stop_a_worker(broker, tmp_path):
    stream = Stream(broker, tmp_path)
    stream.send(zeros(25))
    assert run_worker(stream.project, Event(), until_caught_up=True).rejected == 25
    stream.send(shown(n, position=0 if n % 50 == 0 else 1 + n % 3) for n in range(10_000))
    assert run_worker(stream.project, Event(), until_caught_up=True).impressions == 9800


def test_stream_from_0_on_a_backfilled_project_is_right_after_the_advised_steps(stream, tmp_path):
    ingest(stream.project, [write_lines(tmp_path / "old.jsonl", pages(range(1500), top=1))])
    stream.send(pages(range(1500, 2100), top=0))
    with pytest.raises(ClickloomError, match=r"input\.first_position.*--replay"):
        stream.read_until(lambda event_counts: event_counts.impressions > 1500)
    stream.set({"input.first_position": 0})
    replay_dead_letters(stream.project)
    stream.read_until(lambda event_counts: event_counts.impressions == 2100)
    assert logged_positions(stream.project) == {f"i{n}": 1 + n % 3 for n in range(2100)}


def test_stream_from_0_that_comes_a_page_at_a_time_is_never_passed_on(broker, tmp_path):
    stream = Stream(broker, tmp_path)
    source = KafkaSource(stream.project.settings, stream.project.manifest(), None, False)
    batches, sent = source.batches(Event(), False), iter(range(0, 9000, 30))

    def step():
        stream.send(pages(range(first := next(sent), first + (3 if first < 600 else 30)), top=0))
        assert next(batches).events.is_empty()

    with pytest.raises(ClickloomError, match=r"input\.first_position"):
        wait_until(step)
    source.close()


@pytest.mark.parametrize("first", [0, 1])
def test_short_stream_that_starts_elsewhere_is_refused_whole(broker, tmp_path, first):
    """Our own layout starts at 1, and UBI is taken to start at 0."""
    stream, rows = Stream(broker, tmp_path), pages(range(90), top=first)
    stream.set({f"input.fields.{name}": name for name in rows[0]})
    stream.set({"input.format": ["clickloom", "ubi"][first]})
    stream.send(rows)
    with pytest.raises(ClickloomError, match=r"input\.first_position"):
        run_worker(stream.project, Event(), until_caught_up=True)
    stream.set({"input.first_position": first})
    run_worker(stream.project, Event(), until_caught_up=True)
    assert logged_positions(stream.project) == {f"i{n}": 1 + n % 3 for n in range(90)}
