import gzip
import json
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest

from benchmarks.films import Films
from clickloom_models.errors import ClickloomError
from clickloom_workers.simulator.output import write_events
from tests.workers.simulator.test_market import fingerprint, impressions_of

RANKLENS = Path(__file__).parents[4] / "shared" / "data" / "ranklens"
needs_ranklens = pytest.mark.skipif(not RANKLENS.exists(), reason=f"No RankLens in {RANKLENS}")


@pytest.fixture(scope="module")
def log():
    return impressions_of(Films(RANKLENS, 50_000, seed=3))


@needs_ranklens
def test_click_process_is_frozen(log):
    assert fingerprint(log) == (4943, 126464060)


@needs_ranklens
def test_films_that_carry_the_tag_are_clicked_more(log):
    with gzip.open(RANKLENS / "metarank.jsonl.gz") as lines:
        items = [event for event in map(json.loads, lines) if event["event"] == "item"]
    tagged = [
        f"{item['item']} {tag}"
        for item in items
        for field in item["fields"]
        if field["name"] == "tags"
        for tag in field["value"]
    ]
    has_tag = (pl.col("ad_id") + " " + pl.col("query")).is_in(tagged)
    clicked = pl.col("click_timestamp").is_not_null()
    rate = dict(log.filter(position=1).group_by(has_tag).agg(clicked.mean()).rows())
    assert rate[True] > 2 * rate[False] > 0


@needs_ranklens
def test_new_films_arrive_and_no_page_repeats_one(log):
    debut = log.group_by("ad_id").agg(pl.col("timestamp").min())["timestamp"]
    assert (debut > log["timestamp"][-1] - timedelta(days=7)).mean() > 0.08
    assert not log.select("request_id", "ad_id").is_duplicated().any()


@needs_ranklens
def test_films_are_written_like_any_market(tmp_path):
    counts = write_events(Films(RANKLENS, 500), tmp_path / "films.jsonl")
    events = [json.loads(line) for line in (tmp_path / "films.jsonl").read_bytes().splitlines()]
    assert len(events) == 500 + counts.clicks


def test_folder_without_the_data_is_a_clear_error(tmp_path):
    with pytest.raises(ClickloomError, match="Cannot read"):
        Films(tmp_path, 10)
