"""Requests whose ads each inherit long texts."""

import polars as pl
import pytest

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.pipeline.pipeline import Pipeline
from tests.conftest import write_lines
from tests.workers.kafka.streams import START_S, Stream

_MOST_BYTES = 64 << 20


def requests(count, text_bytes):
    texts = {"query": "q" * text_bytes, "title": "t" * text_bytes}
    ads = [f"a{number}" for number in range(2000)]
    for number in range(count):
        yield {"timestamp": START_S + number, "request_id": number, "ads": ads} | texts
        yield {"timestamp": "never", "request_id": number, "ads": ["a"]}


@pytest.fixture
def sizes(monkeypatch):
    """The text of each batch that the pipeline is given."""
    sizes, process = [], Pipeline.process

    def measured(self, batch, **options):
        lengths = batch.events.select(pl.col("query", "title").str.len_bytes().cast(pl.Int64).sum())
        sizes.append(sum(lengths.row(0)))
        process(self, batch, **options)

    monkeypatch.setattr(Pipeline, "process", measured)
    return sizes


@pytest.mark.parametrize("source", ["file", "worker", "cluster"])
@pytest.mark.parametrize(("count", "text_bytes"), [(5, 32_000), (25, 2000)])
def test_batch_is_bounded_by_what_it_expands_to(
    request, make_project, tmp_path, sizes, source, count, text_bytes
):
    records = list(requests(count, text_bytes))
    if source == "file":
        project = make_project({"join.memory": "256MiB"})
        ingest(project, [write_lines(tmp_path / "requests.jsonl", records)])
    else:
        broker = request.getfixturevalue("broker")
        stream = Stream(broker, tmp_path, is_cluster=source == "cluster", partitions=2)
        stream.set({"join.memory": "256MiB"})
        stream.send(records[::2], partition=0)
        stream.send(records[1::2], partition=1)
        stream.read_until(lambda t: (t.impressions, t.rejected) == (2000 * count, count))
        project = stream.project
    event_counts = project.manifest().event_counts
    assert (event_counts.impressions, event_counts.rejected, event_counts.duplicates) == (
        2000 * count,
        count,
        0,
    )
    assert sum(sizes) == 2000 * count * 2 * text_bytes and max(sizes) <= _MOST_BYTES


def test_later_steps_read_long_rows_a_few_at_a_time(make_project, tmp_path):
    ingest(project := make_project(), [write_lines(tmp_path / "long.jsonl", requests(4, 32_000))])
    with open_history(project) as history:
        replayed = [span.impressions for span in history.spans(())]
        recovered = list(history.log.batches(IMPRESSIONS, 0, 1 << 16))
    for parts in (replayed, recovered):
        assert sum(map(len, parts)) == 8000 and max(map(len, parts)) <= 2000  # one request
