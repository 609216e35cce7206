import gzip
import random

import polars as pl
import pytest

from clickloom_models.errors import ClickloomError
from clickloom_workers.events.batch import Kind, event_schema
from clickloom_workers.reading.files import FileSource
from tests.workers.reading.samples import (
    START_S,
    Outcome,
    decode,
    impression,
    lines,
    mixed_records,
    read,
    read_bytes,
    settings_with,
)

HEADER = "timestamp,position,ad_id,clicked\n"


def labelled_rows(count, start=0):
    return "".join(
        f"{START_S + n // 3},1,a,{int(n % 3 == 0)}\n" for n in range(start, start + count)
    )


def time_and_kind(event):
    return event["time_us"], event["kind"]


@pytest.mark.parametrize("seed", range(2))
def test_unsorted_files_larger_than_the_buffers_come_out_stably_sorted(
    tmp_path, small_buffers, seed
):
    records = mixed_records(seed, 400)
    (tmp_path / "a").write_bytes(lines(records[:150]))
    (tmp_path / "b").write_bytes(gzip.compress(lines(records[150:])))
    outcome, whole = read(tmp_path, "a", "b"), decode(records)
    assert outcome.events == sorted(whole.events, key=time_and_kind)
    assert (outcome.causes, outcome.ignored) == (whole.causes, whole.ignored)


def test_batches_have_one_size_and_nothing_comes_below_a_watermark(tmp_path, small_buffers):
    (tmp_path / "a").write_bytes(lines(mixed_records(0, 300)))
    settings = settings_with()
    with FileSource([str(tmp_path / "a")], settings, {}, tmp_path) as source:
        batches = [batch for batch in source if len(batch.events)]
    assert sum(len(batch.events) for batch in batches) == source.events
    assert {len(batch.events) for batch in batches[:-1]} == {40}
    assert all(batch.events.schema == event_schema(settings.attributes) for batch in batches)
    for batch, following in zip(batches, batches[1:], strict=False):  # noqa: RUF007
        assert 0 < batch.watermark_us <= following.events["time_us"].min()


@pytest.mark.parametrize("seed", range(2))
def test_runs_stopped_at_any_batch_add_up_to_an_undisturbed_run(tmp_path, small_buffers, seed):
    records, rng = mixed_records(seed, 200), random.Random(seed)
    (tmp_path / "a").write_bytes(lines(records[:120]))
    (tmp_path / "b").write_bytes(lines(records[120:]))
    (tmp_path / "c").write_text(HEADER + labelled_rows(50))
    whole, outcome = read(tmp_path, "a", "b", "c", "a"), Outcome()
    while len(outcome.skipped) < 4:
        read(tmp_path, "a", "b", "c", "a", after=outcome, batches=rng.randint(1, 4))
    assert (outcome.events, outcome.rejects) == (whole.events, whole.rejects)
    assert (outcome.ignored, outcome.sources) == (whole.ignored, whole.sources)


@pytest.mark.parametrize("seed", range(3))
def test_stopped_runs_on_other_files_that_grow_still_give_each_record_once(
    tmp_path, small_buffers, seed
):
    rng, outcome = random.Random(seed), Outcome()
    records = {"a": mixed_records(seed, 120), "b": mixed_records(seed + 10, 120)}
    for size in (30, 30, 60, 90, 120):
        for name in records:
            (tmp_path / name).write_bytes(lines(records[name][:size]))
        names = rng.sample(list(records), rng.randint(1, 2))
        read(tmp_path, *names, after=outcome, batches=rng.randint(1, 4))
    read(tmp_path, "b", "a", after=outcome)
    assert outcome.unordered() == decode(records["a"] + records["b"]).unordered()


def test_known_content_is_skipped_under_any_name_or_packing(tmp_path):
    outcome = read_bytes(tmp_path, HEADER + labelled_rows(6), "a")
    (tmp_path / "b").write_bytes(gzip.compress((tmp_path / "a").read_bytes()))
    read(tmp_path, "a", "b", after=outcome)
    assert len(outcome.impressions) == 6
    assert outcome.skipped == [str(tmp_path / "a"), str(tmp_path / "b")]


def test_identical_labelled_rows_each_count_and_click_after_the_delay(tmp_path):
    outcome = read_bytes(tmp_path, HEADER + f"{START_S},1,a,1\n" * 2, click_delay="3s")
    first, second, *clicks = outcome.events
    assert first["id"] != second["id"]
    assert [(click["kind"], click["id"], click["time_us"]) for click in clicks] == [
        (Kind.CLICK, shown["id"], shown["time_us"] + 3_000_000) for shown in (first, second)
    ]


def test_click_delay_stops_at_the_window(tmp_path):
    shown, click = read_bytes(tmp_path, HEADER + labelled_rows(1), click_delay="2h").events
    assert click["time_us"] - shown["time_us"] == settings_with().join.window.us


def test_click_keeps_its_row_when_the_file_grows_after_a_stopped_run(tmp_path, small_buffers):
    (tmp_path / "a").write_text(HEADER + labelled_rows(90))
    outcome = read(tmp_path, "a", batches=1)
    (tmp_path / "a").write_text(HEADER + labelled_rows(120))
    read(tmp_path, "a", after=outcome)
    ids = {event["id"] for event in outcome.impressions}
    clicked = [event["id"] for event in outcome.events if event["kind"] == Kind.CLICK]
    assert (len(outcome.impressions), len(ids), len(clicked)) == (120, 120, 40)
    assert ids.issuperset(clicked)


def test_files_that_start_alike_do_not_share_ids(tmp_path):
    for name, rows in (("empty", ""), ("a", labelled_rows(3)), ("b", labelled_rows(3, start=3))):
        (tmp_path / name).write_text(HEADER + rows)
    assert len({event["id"] for event in read(tmp_path, "empty", "a", "b").impressions}) == 6


@pytest.mark.parametrize(("missing", "causes"), [(1, []), (9, ["invalid JSON"])])
def test_half_written_last_line_counts_once_when_it_is_finished(tmp_path, missing, causes):
    records = [impression(number) for number in range(5)]
    outcome = read_bytes(tmp_path, lines(records[:3])[:-missing])
    (tmp_path / "events").write_bytes(lines(records))
    read(tmp_path, "events", after=outcome)
    assert outcome.column("impression_id") == ["i0", "i1", "i2", "i3", "i4"]
    assert outcome.causes == causes


def test_row_that_was_cut_before_its_label_keeps_its_id_and_gains_its_click(tmp_path):
    outcome = read_bytes(tmp_path, HEADER + labelled_rows(4)[:-2])
    (tmp_path / "events").write_text(HEADER + labelled_rows(5))
    read(tmp_path, "events", after=outcome)
    assert len({event["id"] for event in outcome.impressions}) == 5
    assert outcome.column("kind").count(Kind.CLICK) == 2


def test_reject_has_its_place_cause_and_bytes(tmp_path):
    bad = b'{"impression_id": "x", "ad_id": "a", "position": "top", "timestamp": 1772359200}'
    (reject,) = read_bytes(tmp_path, lines([impression(1), b"", bad, impression(2)])).rejects
    assert (reject["place"], reject["cause"]) == (f"{tmp_path}/events line 3", "bad position")
    assert reject["detail"].startswith(f'{reject["place"]}: position is "top", expected')
    assert reject["record"] == bad


def test_missing_file_is_refused_on_entering(tmp_path):
    (tmp_path / "a").write_bytes(lines([impression()]))
    with pytest.raises(ClickloomError, match=r"absent\.jsonl: no such file"):
        read(tmp_path, "a", "absent.jsonl", batches=0)


def test_mostly_unreadable_file_is_refused_on_entering(tmp_path):
    (tmp_path / "a").write_bytes(lines([impression(1), *[impression(2, ad_id=None)] * 2]))
    with pytest.raises(ClickloomError, match=r"(?s)a line 2: there is no ad_id.*2 of 3"):
        read(tmp_path, "a", batches=0)


def test_file_with_ignored_records_is_read_again_once_their_type_is_mapped(tmp_path):
    (tmp_path / "b").write_bytes(lines([impression(3)]))
    (tmp_path / "a").write_bytes(lines([impression(1), impression(2, type="view")]))
    outcome = read(tmp_path, "a", "b")
    for skipped in (1, 2):
        read(tmp_path, "a", "b", after=outcome, types={"impression": "view"})
        assert len(outcome.skipped) == skipped
    assert outcome.column("impression_id") == ["i1", "i3", "i1", "i2"]


def test_shorter_or_mended_copy_gives_rows_with_no_id_the_same_ids(tmp_path):
    whole = HEADER + labelled_rows(60)
    broken = whole.replace(f"{START_S + 18},1,a,1", f"{START_S + 18},top,a,1")
    outcome = read_bytes(tmp_path, broken)
    assert len(outcome.impressions) == 59
    for copy in (HEADER + labelled_rows(30).rstrip(), whole):
        (tmp_path / "copy").write_text(copy)
        read(tmp_path, "copy", after=outcome)
    assert len({event["id"] for event in outcome.impressions}) == 60


def test_files_that_share_their_first_rows_keep_the_rest_apart(tmp_path):
    same_row = f"{START_S},1,a,0\n"
    for name, count, start in (("a", 100, 100), ("b", 100, 200)):
        (tmp_path / name).write_text(HEADER + same_row * count + labelled_rows(30, start))
        (tmp_path / f"{name}2").write_text(HEADER + labelled_rows(30) + labelled_rows(30, start))
    outcome = read(tmp_path, "a", "b", repeats="count")
    assert len({event["id"] for event in outcome.impressions}) == 260
    assert len({event["id"] for event in read(tmp_path, "a2", "b2").impressions}) == 90


@pytest.mark.parametrize(
    ("name", "extra", "message", "remedy", "kinds"),
    [
        (
            "log",
            {"position": 1, "is_click": 1},
            "clicked",
            {"fields": {"clicked": "is_click"}},
            [1, 2],
        ),
        ("log", {"position": 1, "click": 1}, "clicked", {"fields": {"clicked": ""}}, [1]),
        ("log", {"rank": 1}, "input.fields.position", {"fields": {"position": "rank"}}, [1]),
        ("impressions", {"n": 1}, "fields.position", {"fields": {"position": "n"}}, [1]),
        ("ad_clicks", {"position": 1}, "click_files", {"click_files": ["ad_*"]}, [2]),
        (
            "clicks/part-0",
            {"query": "q", "position": 1},
            "click_files",
            {"click_files": ["clicks/*"]},
            [2],
        ),
    ],
)
@pytest.mark.parametrize("write", [pl.DataFrame.write_ndjson, pl.DataFrame.write_csv])
def test_file_whose_clicks_would_be_missed_or_made_up_is_refused_until_a_setting_says(
    tmp_path, write, name, extra, message, remedy, kinds
):
    (tmp_path / "clicks").mkdir()
    write(pl.DataFrame([impression(type=None, position=None) | extra]), tmp_path / name)
    with pytest.raises(ClickloomError, match=message):
        read(tmp_path, name)
    assert read(tmp_path, name, **remedy).column("kind") == kinds


def test_untyped_clicks_among_impressions_need_the_setting(tmp_path, small_buffers):
    shown = [impression(number, type=None) for number in range(3)]
    clicks = [impression(number, type=None, position=None) for number in range(3)]
    outcome = read_bytes(tmp_path, lines(shown), "impression_log")
    (tmp_path / "impression_log").write_bytes(lines(shown + clicks))
    with pytest.raises(ClickloomError, match=r"input\.infer_clicks"):
        read(tmp_path, "impression_log", after=outcome)
    assert (
        read(tmp_path, "impression_log", after=outcome, infer_clicks=True)
        .column("kind")
        .count(Kind.CLICK)
        == 3
    )
