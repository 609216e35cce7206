import gzip
import io
import json
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

from clickloom_models.errors import ClickloomError
from clickloom_workers.reading import parquet as parquet_reader
from tests.workers.reading.samples import (
    START_S,
    Outcome,
    decode,
    impression,
    lines,
    read,
    read_bytes,
)

RECORDS = [impression(at, query=f'é [{at}], "x" \\', interests=["b", "a"]) for at in range(5)]


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def as_parquet(table, **options):
    file = io.BytesIO()
    parquet.write_table(table, file, **options)
    return file.getvalue()


PACKINGS = {
    "lines": lines,
    "byte-order mark and CRLF": lambda r: b"\xef\xbb\xbf" + lines(r).replace(b"\n", b"\r\n"),
    "UTF-16": lambda records: lines(records).decode().encode("utf-16"),
    "gzip in members": lambda r: gzip.compress(lines(r[:2])) + gzip.compress(lines(r[2:])),
    "zstd in frames": lambda records: zstd(lines(records[:2])) + zstd(lines(records[2:])),
    "array": lambda records: json.dumps(records).encode(),
    "indented array in gzip": lambda records: gzip.compress(json.dumps(records, indent=2).encode()),
    "indented objects": lambda r: "\n".join(json.dumps(each, indent=2) for each in r).encode(),
    "Parquet": lambda records: as_parquet(pa.Table.from_pylist(records)),
}


@pytest.mark.parametrize("name", PACKINGS)
def test_each_packing_reads_alike_and_adds_only_new_records_as_it_grows(tmp_path, name):
    outcome = read_bytes(tmp_path, PACKINGS[name](RECORDS[:3]))
    (tmp_path / "events").write_bytes(PACKINGS[name](RECORDS))
    assert read(tmp_path, "events", after=outcome).unordered() == decode(RECORDS).unordered()


def test_bad_element_of_an_array_is_rejected_by_its_number(tmp_path):
    outcome = read_bytes(tmp_path, json.dumps([*RECORDS[:2], 7, *RECORDS[2:]]))
    assert len(outcome.events) == 5
    assert [reject["place"] for reject in outcome.rejects] == [f"{tmp_path}/events record 3"]


@pytest.mark.parametrize("first", [b'tion": 1}', b'[{"a": 1}]'])
def test_json_lines_with_a_bad_first_line_are_still_json_lines(tmp_path, first):
    outcome = read_bytes(tmp_path, lines([first, *RECORDS]))
    assert (len(outcome.events), len(outcome.rejects)) == (5, 1)


@pytest.mark.parametrize(
    "stamp_type", [pa.timestamp("ns", "Asia/Tokyo"), pa.timestamp("ms", "UTC"), pa.timestamp("us")]
)
def test_parquet_types_read_as_their_text(tmp_path, stamp_type):
    user = uuid.UUID(int=2**128 - 2)
    columns = {
        "Timestamp": pa.array([datetime.fromtimestamp(START_S + 1, UTC)] * 2, stamp_type),
        "position": pa.array([Decimal("2.00")] * 2),
        "item": [{"sku": 2**62 + 1, "image": b"\xff", "sizes": [b"\xfe"]}] * 2,
        "query": pa.array([b"watch"] * 2),
        "user_id": pa.array([user.bytes] * 2, pa.uuid()),
        "gender": pa.array(["f"] * 2).dictionary_encode(),
        "age": [float("nan"), 34.0],
        "tags": pa.array([[("k", b"v")], []], pa.map_(pa.string(), pa.binary())),
        "wait": pa.array([1, 2], pa.duration("s")),
        "clicked": [None, True],
    }
    outcome = read_bytes(tmp_path, as_parquet(pa.table(columns)), fields={"ad_id": "item.sku"})
    first, second, _ = outcome.events
    expected = {"time_us": (START_S + 1) * 10**6, "position": 2, "ad_id": str(2**62 + 1)}
    expected |= {"query": "watch", "user_id": str(user), "gender": "f"}
    assert {name: first[name] for name in expected} == expected
    assert (first.get("age"), second["age"]) == (None, "34")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(lines(RECORDS))[:-20], "damaged or cut short"),
        (zstd(lines(RECORDS))[:-20], "Truncated"),
        (PACKINGS["Parquet"](RECORDS)[:-20], "damaged or cut short"),
        (json.dumps(RECORDS)[:-9].encode(), "brackets do not close"),
        (b"PK\x03\x04 a workbook", "save it as CSV"),
        (b"just some words\n", "is not JSON, Parquet or a table"),
        (lines(RECORDS).decode().encode("utf-16")[:-1], "input.encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_that_cannot_be_read_is_refused_with_the_reason(tmp_path, data, message):
    with pytest.raises(ClickloomError, match=message):
        read_bytes(tmp_path, data)


@pytest.mark.parametrize("data", [b"", b"\n", b"[]", b"timestamp,ad_id\n"])
def test_file_with_no_records_gives_nothing(tmp_path, data):
    assert read_bytes(tmp_path, data).unordered() == ([], [], 0)


def test_json_lines_in_a_legacy_encoding_are_refused_until_it_is_named(tmp_path):
    records = [impression(at, query="café" if at < 2 else "tea") for at in range(9)]
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    with pytest.raises(ClickloomError, match=r"line 1.*input\.encoding"):
        read_bytes(tmp_path, text.encode("cp1252"))
    assert read(tmp_path, "events", encoding="cp1252").unordered() == decode(records).unordered()


@pytest.mark.parametrize(
    "odd",
    [[b'{"q": "\xe9"}'], [b"\xff\xfe", b"\x00\x9c"], [b'{"q": "\xc3"}', b"\xc3", "é".encode()]],
)
def test_damaged_lines_are_no_legacy_encoding(tmp_path, odd):
    outcome = read_bytes(tmp_path, lines([*RECORDS, *odd]))
    assert (len(outcome.events), len(outcome.rejects)) == (5, len(odd))


def labelled_parquet(**columns):
    rows = len(next(iter(columns.values())))
    usual = {"timestamp": START_S, "position": 1, "ad_id": "a", "clicked": 0}
    return as_parquet(pa.table({name: [value] * rows for name, value in usual.items()} | columns))


def test_parquet_bytes_that_are_no_text_leave_their_neighbours_alone(tmp_path):
    data = labelled_parquet(query=[b"watch", b"\xe9"], interests=[[b"b", b"a"], [b"\xe9"]])
    outcome = read_bytes(tmp_path, data)
    assert (outcome.column("query"), outcome.column("interests")) == (
        ["watch", "e9"],
        ["a,b", "e9"],
    )


def test_parquet_id_too_long_for_its_float_is_rejected_and_a_time_is_not(tmp_path):
    data = labelled_parquet(user_id=[7.0, 2.0**60, 1e15], timestamp=[START_S * 1e9] * 3)
    outcome = read_bytes(tmp_path, data)
    assert (outcome.column("user_id"), outcome.causes) == (
        ["7", str(10**15)],
        ["id has lost digits"],
    )
    assert outcome.column("time_us") == [START_S * 10**6] * 2


def test_parquet_that_version_0_2_0_ingested_is_skipped_and_its_rows_keep_their_ids(tmp_path):
    queries = [f"q{at}" for at in range(12)]
    outcome = Outcome(sources={"files": {"80:6c934805792feaae:rows": [0, 10, 0]}})
    for rows, skipped, added in ((10, 1, []), (12, 0, ["q10", "q11"]), (12, 1, ["q10", "q11"])):
        (tmp_path / "a").write_bytes(labelled_parquet(query=queries[:rows]))
        read(tmp_path, "a", after=outcome)
        assert (len(outcome.skipped), outcome.column("query")) == (skipped, added)
    shorter = read_bytes(tmp_path, labelled_parquet(query=queries[:9]))
    assert shorter.column("impression_id")[:2] == ["3765014936066348501", "15259315941674764985"]


UNREAD = {
    "text": (pa.string(), "a", "b"),
    "bytes": (pa.binary(), b"\xff", b"\xfe"),
    "whole": (pa.int8(), 0, None),
    "fraction": (pa.float32(), 0.5, 0.25),
    "flag": (pa.bool_(), False, None),
    "decimal": (pa.decimal128(30, 2), Decimal(1), Decimal(2)),
    "time": (pa.timestamp("ms"), 1, 2),
    "list": (pa.list_(pa.string()), ["a", "b"], ["b", "a"]),
    "struct": (pa.struct({"a": pa.int8(), "b": pa.int8()}), {"a": 1}, {"b": 1}),
    "map": (pa.map_(pa.int8(), pa.string()), [(1, "a")], [(1, "b")]),
}


@pytest.mark.parametrize("name", UNREAD)
def test_parquet_is_known_by_every_value_and_not_by_its_batches(tmp_path, monkeypatch, name):
    kind, usual, other = UNREAD[name]
    outcome = read_bytes(tmp_path, labelled_parquet(extra=pa.array([usual] * 3, kind)))
    monkeypatch.setattr(parquet_reader, "BATCH_ROWS", 2)
    for values, rows in (([usual] * 3 + [other], 4), ([usual, usual, other], 7)):
        (tmp_path / "a").write_bytes(labelled_parquet(extra=pa.array(values, kind)))
        assert len(read(tmp_path, "a", after=outcome).events) == rows


def test_rejected_parquet_row_keeps_its_unread_columns(tmp_path):
    data = labelled_parquet(position=[1] * 99 + [-1], note=list(range(100)))
    (reject,) = read_bytes(tmp_path, data).rejects
    assert reject["place"].endswith("row 100")
    assert json.loads(reject["record"])["note"] == 99


def test_parquet_row_past_a_limit_leaves_the_others_their_values(tmp_path):
    data = labelled_parquet(query=list("abc"), interests=[[1], [1] * 300_000, [3]])
    outcome = read_bytes(tmp_path, data)
    assert (outcome.column("query"), outcome.column("interests")) == (["a", "c"], ["1", "3"])
    assert outcome.causes == ["too many values"]


def test_invalid_element_spoils_only_itself_and_an_open_array_is_refused(tmp_path):
    text = json.dumps([*RECORDS, [RECORDS[0]]]).replace('"i2"', "i2")
    assert read_bytes(tmp_path, text).causes == ["invalid JSON", "not a JSON object"]
    with pytest.raises(ClickloomError, match="brackets do not close"):
        read_bytes(tmp_path, json.dumps(RECORDS)[:-1])
