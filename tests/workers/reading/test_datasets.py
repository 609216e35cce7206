"""Files and folders as warehouses and reporting tools write them."""

import json
import random
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

from clickloom_models.errors import ClickloomError
from clickloom_workers.events.batch import Kind
from clickloom_workers.jobs.ingest import check_ingest, ingest
from clickloom_workers.reading.check import check
from tests.workers.reading.samples import (
    START_S,
    START_US,
    Outcome,
    decode,
    impression,
    lines,
    read,
    read_bytes,
)

ROW = {"timestamp": START_S, "ad_id": "a", "position": 1}


@pytest.mark.parametrize("copies", [1, 9])
def test_hive_folders_are_columns_and_tell_equal_files_apart(tmp_path, copies):
    labels = [(1, "smart tv/4k"), (0, "smart tv/4k"), (0, None)]
    rows = [
        ROW | {"query": f"q{at}", "clicked": c, "device": d}
        for c, d in labels
        for at in range(copies)
    ]
    parquet.write_to_dataset(pa.Table.from_pylist(rows), tmp_path / "log", ["clicked", "device"])
    outcome = read(tmp_path, "log")
    assert len({event["id"] for event in outcome.impressions}) == 3 * copies
    assert Counter(event.get("device") for event in outcome.impressions) == {
        "smart tv/4k": 2 * copies,
        None: copies,
    }
    assert outcome.column("kind").count(Kind.CLICK) == copies
    assert len(read(tmp_path, "log", after=outcome).skipped) == 3


def test_dead_letter_keeps_the_columns_of_its_folder(tmp_path):
    (tmp_path / "type=click").mkdir()
    clicks = [impression(at, type=None) for at in range(2)] + [{"impression_id": "i"}]
    outcome = read_bytes(tmp_path, lines(clicks), "type=click/part-0")
    assert outcome.column("kind") == [Kind.CLICK] * 2
    assert json.loads(outcome.rejects[0]["record"]) == {"type": "click", "impression_id": "i"}


def test_int96_is_an_instant_whatever_the_zone(tmp_path):
    stamp = datetime.fromtimestamp(START_S, UTC)
    table = pa.Table.from_pylist([impression(timestamp=stamp, meta={"at": stamp})])
    parquet.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True)
    for path in ("timestamp", "meta.at"):
        outcome = read(tmp_path, "a", time_zone="Europe/Paris", fields={"timestamp": path})
        assert outcome.column("time_us") == [START_US]


@pytest.mark.parametrize(
    "unused",
    [
        pa.array([Decimal(1)], pa.decimal256(76, 38)),
        pa.array([[{"a": Decimal(1)}]], pa.list_(pa.struct({"a": pa.decimal256(76, 38)}))),
        pa.array([Decimal(1)], pa.decimal32(5, 2)),
        pa.array([1.5], pa.float16()),
        pa.array([1], pa.time32("ms")),
        pa.array([2**62], pa.timestamp("ms", "+05:30")),
        pa.array([2**31 - 1], pa.date32()),
        pa.array([None]),
        pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
        pa.array([[(b"\xff", [b"\xfe"])]], pa.map_(pa.binary(), pa.list_(pa.binary()))),
        pa.array(["{}"], pa.json_()),
        pa.array([1], pa.bool8()),
        pa.array([b"\xff"], pa.binary()).view(pa.string()),
    ],
    ids=lambda column: str(column.type),
)
def test_unused_column_of_any_type_changes_nothing(tmp_path, unused):
    parquet.write_table(
        pa.Table.from_pylist([impression()]).append_column("x", unused), tmp_path / "a"
    )
    assert read(tmp_path, "a").events == decode([impression()]).events
    assert check([tmp_path / "a"]).impressions == 1


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/a", "Hudi"),
    ],
)
@pytest.mark.parametrize("path", ["table", "table/data/*", "file://{}/table"])
def test_table_whose_files_may_hold_deleted_rows_is_refused_by_name(tmp_path, mark, kind, path):
    for name in (mark, "data/part-0"):
        (tmp_path / "table" / name).parent.mkdir(parents=True)
        (tmp_path / "table" / name).write_bytes(lines([impression()]))
    with pytest.raises(ClickloomError, match=f"has {mark.partition('/')[0]}.*{kind}'s library"):
        read(tmp_path, path.format(tmp_path))


@pytest.mark.parametrize("count", [3, 3000])
def test_objects_with_no_line_breaks_are_read(tmp_path, count):
    records = [
        impression(at, query='}{"', extra=[{"a": 1}, {"a": float("nan")}]) for at in range(count)
    ]
    assert read_bytes(tmp_path, "".join(map(json.dumps, records))).events == decode(records).events


def test_backslash_before_a_quote_is_refused_until_the_setting_says(tmp_path):
    cells = [r'"55\" tv"', r'"\"oled\", tv"', r'"a,\\"', "plain"]
    text = "timestamp,position,ad_id,query,clicked\n" + "".join(
        f"{START_S},1,a,{q},0\n" for q in cells
    )
    with pytest.raises(ClickloomError, match=r"line 2.*input\.quote_escape"):
        read_bytes(tmp_path, text)
    queries = read(tmp_path, "events", quote_escape="backslash").column("query")
    assert queries == ['55" tv', '"oled", tv', "a,\\", "plain"]


def test_table_with_no_header_takes_its_names_from_the_setting(tmp_path):
    columns, text = (
        ["timestamp", "ad_id", "position", "clicked"],
        f"{START_S}\ta,b,c,d,e\t1\t0\n" * 2,
    )
    with pytest.raises(ClickloomError, match=r"input\.columns"):
        read_bytes(tmp_path, text)
    assert read(tmp_path, "events", columns=columns).column("ad_id") == ["a,b,c,d,e"] * 2
    with_header = f"position,ad_id,timestamp,clicked\n1,a,{START_S},0\n"
    assert read_bytes(tmp_path, with_header, columns=columns).column("ad_id") == ["a"]


@pytest.mark.parametrize(
    ("name", "is_read"),
    [("purchases.csv", False), ("post_click_purchases.csv", False), ("clicks.csv", True)],
)
def test_file_of_ids_and_times_holds_clicks_only_if_its_name_says_so(tmp_path, name, is_read):
    (tmp_path / name).write_text(f"impression_id,timestamp\ni1,{START_S}\n")
    result = check([tmp_path / name])
    assert (result.clicks, "input.click_files" in (result.files[0].refusal or "")) == (
        is_read,
        not is_read,
    )


def test_run_that_ignores_every_record_is_an_error_for_ingest_and_check(tmp_path):
    with pytest.raises(ClickloomError, match=r'All 2 records are ignored.*"view".*input\.types'):
        read_bytes(tmp_path, lines([impression(at, type="view") for at in range(2)]))
    assert "are ignored" in check([tmp_path / "events"]).files[0].refusal
    assert read_bytes(tmp_path, lines([impression()]), "more").events
    assert read(tmp_path, "events", "more").ignored == 2


COUNTS = {"fields": {"impressions": "Impr.", "clicks": "Clicks"}}


def report(*counts):
    rows = (
        f'2026-03-{1 + at:02},a{at},1,"{shown}",{clicks}\n'
        for at, (shown, clicks) in enumerate(counts)
    )
    return "timestamp,ad_id,position,Impr.,Clicks\n" + "".join(rows)


def test_aggregated_rows_count_as_their_impressions_and_clicks(make_project, tmp_path):
    (path := tmp_path / "report.csv").write_text(
        report(("70,000", 700), (3, 3), (0, 0), (1, 0), (2, 5), ("1.000", 0))
    )
    project = make_project({f"input.fields.{k}": v for k, v in COUNTS["fields"].items()})
    assert (check_ingest(project, [path]).impressions, check_ingest(project, [path]).clicks) == (
        70_004,
        703,
    )
    added, causes, *_ = ingest(project, [path])
    assert (added.impressions, added.clicks, added.duplicates, added.ignored) == (70_004, 703, 0, 1)
    assert causes == {"bad count": 2}
    assert ingest(project, [path]).added.impressions == 0


def test_counts_are_refused_until_mapped_and_check_suggests_them(tmp_path):
    for fields in ({}, {"clicked": "Clicks"}):
        with pytest.raises(ClickloomError, match=r'input\.fields\.impressions = "Impr\."'):
            read_bytes(tmp_path, report((9, 1), (5, 0)), fields=fields)
    suggested = check([tmp_path / "events"]).suggested_settings
    assert suggested == {f"input.fields.{k}": v for k, v in COUNTS["fields"].items()}


@pytest.mark.parametrize("seed", range(3))
def test_run_stopped_within_an_aggregated_row_loses_no_copy(tmp_path, small_buffers, seed):
    rng = random.Random(seed)
    counts = [(shown := rng.randint(1, 70), rng.randint(0, shown)) for _ in range(8)]
    expected, outcome = read_bytes(tmp_path, report(*counts), **COUNTS), Outcome()
    assert len(expected.events) == sum(map(sum, counts))
    while not outcome.skipped:
        read(tmp_path, "events", after=outcome, batches=rng.randint(1, 5), **COUNTS)
    assert set(map(repr, outcome.events)) == set(map(repr, expected.events))


def test_message_with_counts_is_rejected():
    assert decode([impression(**{"Impr.": 5, "Clicks": 1})], **COUNTS).causes == [
        "aggregated message"
    ]


def test_check_refuses_an_overlap_with_the_log_as_ingest_does(make_project, tmp_path):
    rows = pl.DataFrame([ROW | {"timestamp": START_S + at, "clicked": 0} for at in range(200)])
    rows.write_csv(tmp_path / "a"), rows[50:].write_csv(tmp_path / "b")
    ingest(project := make_project(), [tmp_path / "a"])
    again, overlapping = check_ingest(project, [tmp_path / "a", tmp_path / "b"]).files
    assert (again.records, again.refusal) == (200, None)
    with pytest.raises(ClickloomError) as refusal:
        ingest(project, [tmp_path / "b"])
    assert str(refusal.value).startswith(overlapping.refusal)


def test_report_has_dashes_for_none_spaces_in_thousands_and_totals_that_are_no_ads(tmp_path):
    text = (
        report(("1 200", "--"), (5, 1), (9, 9), (9, 9)).replace("a2", " --").replace("a3", "Total")
    )
    outcome = read_bytes(tmp_path, text, **COUNTS)
    assert (len(outcome.impressions), len(outcome.events)) == (1205, 1206)
    assert outcome.causes == ["total row"] * 2
    assert check([tmp_path / "events"]).suggested_settings["input.fields.clicks"] == "Clicks"


@pytest.mark.parametrize(
    ("column", "cells", "setting"),
    [
        ("timestamp", ["2026031415", "2026031500"], "input.time_format"),
        ("event_name", ["impression", "click"], 'input.fields.type = "event_name"'),
        ("device", ["{'category': 'm'}", '{"category": "d"}'], '"device.category"'),
        ("user_id", ["1.2345678E7", "1.0E10"], "with that column as text"),
    ],
)
def test_column_that_would_be_misread_refuses_its_table(tmp_path, column, cells, setting):
    rows = [impression(at, type=None, **{column: cell}) for at, cell in enumerate(cells)]
    with pytest.raises(ClickloomError, match=setting):
        read_bytes(tmp_path, pl.DataFrame(rows).write_csv())
