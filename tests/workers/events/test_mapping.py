"""Paths and ids, for every source alike."""

import csv
import io
import json
import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from clickloom_featurestore.feast_plugin.request import to_texts
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.batch import Kind
from tests.workers.reading.samples import START_S, decode, impression, lines, read, read_bytes

UUID = uuid.UUID("f81d4fae-7dec-41d0-a765-00a0c91e6bf6")


def as_parquet(table):
    parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


def as_csv(records):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]))
    writer.writeheader()
    for record in records:
        writer.writerow(
            {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in record.items()}
        )
    return text.getvalue()


# Each puts a value one step deeper, and gives that step's path.
WRAPPERS = [
    lambda key, value: ({key: value, "other": 1}, key),
    lambda key, value: ([{key: value}], key),
    lambda key, value: ([{key: value}], f"0.{key}"),
    lambda key, value: ([{"key": "other", "value": None}, {"key": key, "value": value}], key),
    lambda key, value: ([{"name": key, "value": value}], key),
    lambda key, value: (json.dumps({key: value}), key),
]


@pytest.mark.parametrize("seed", range(40))
def test_any_nesting_in_any_format_gives_the_events_of_flat_records(tmp_path, seed):
    rng = random.Random(seed)
    flat = [
        impression(
            at,
            ad_id=rng.randrange(2**62),
            position=rng.randint(1, 9),
            query="".join(rng.choices('ab é,"\\東', k=8)),
            user_id=str(uuid.UUID(int=rng.getrandbits(128))),
        )
        for at in range(12)
    ]
    nested, fields = [{} for _ in flat], {}
    for number, name in enumerate(flat[0]):
        values, path = [record[name] for record in flat], []
        for depth, wrap in enumerate(rng.choices(WRAPPERS, k=rng.randrange(4))):
            spelt = rng.choice([f"step_{depth}", f"Step {depth}", f"step{depth}"])
            values = [wrap(spelt, value)[0] for value in values]
            path.insert(0, wrap(f"step_{depth}", None)[1])
        fields[name] = ".".join([f"column_{number}", *path])
        for record, value in zip(nested, values, strict=True):
            record[f"Column{number}"] = value
    expected = decode(flat).events
    assert len(expected) == 12
    assert decode(nested, fields=fields).events == expected
    for data in (
        lines(nested),
        json.dumps(nested),
        as_csv(nested),
        as_parquet(pa.Table.from_pylist(nested)),
    ):
        assert read_bytes(tmp_path, data, fields=fields).events == expected


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (7001, pa.uint16(), "7001"),
        (7001.0, pa.float64(), "7001"),
        (np.float32(7001), pa.float32(), "7001"),
        (Decimal("7000.000000000"), pa.decimal128(38, 9), "7000"),
        (Decimal("7001.50"), pa.decimal256(76, 38), "7001.5"),
        (Decimal(10**37 + 1), pa.decimal128(38, 0), str(10**37 + 1)),
        (b"7001", pa.binary(), "7001"),
        (b"\x01\xff", pa.binary(), "01ff"),
        (UUID.bytes, pa.binary(16), str(UUID)),
        (UUID, pa.uuid(), str(UUID)),
    ],
)
def test_id_has_one_spelling_in_events_and_in_lookups(tmp_path, value, kind, text):
    table = pa.Table.from_pylist([impression()]).append_column("user_id", pa.array([value], kind))
    assert read_bytes(tmp_path, as_parquet(table)).column("user_id") == [text]
    assert to_texts("user_id", [value], optional=False) == [text]


def test_float32_id_past_its_precision_is_rejected(tmp_path):
    ids = pa.array([1.0, 2.0, 2.0**24 + 2], pa.float32())
    table = pa.Table.from_pylist(list(map(impression, range(3)))).append_column("user_id", ids)
    assert read_bytes(tmp_path, as_parquet(table)).causes == ["id has lost digits"]


def test_column_of_ids_that_all_end_in_point_zero_is_refused_until_the_setting_says(tmp_path):
    text = as_csv([impression(at, user_id=user) for at, user in enumerate(["101.0", "", "20.00"])])
    with pytest.raises(
        ClickloomError, match=r'user_id has text such as "101\.0".*input\.float_ids'
    ):
        read_bytes(tmp_path, text)
    assert read(tmp_path, "events", float_ids="number").column("user_id") == ["101", None, "20"]
    assert read(tmp_path, "events", float_ids="text").column("user_id") == ["101.0", None, "20.00"]


def test_one_id_that_ends_in_point_zero_is_kept_with_a_warning(tmp_path):
    outcome = read_bytes(tmp_path, lines([impression(1, ad_id="3.0"), impression(2, ad_id="3.1")]))
    assert outcome.column("ad_id") == ["3.0", "3.1"]
    assert "input.float_ids" in outcome.warnings[0]


@pytest.mark.parametrize("position", ["1,000", "12,000"])
def test_position_with_a_thousands_mark_is_rejected(position):
    assert decode([impression(position=position)]).causes == ["bad position"]


def test_objects_are_rejected_with_a_path_for_each_and_only_where_they_are_used():
    objects = {"query": {"string": "watch"}, "geo": {"country": "FR"}}
    outcome = decode([impression(**objects), impression(type="click", **objects)])
    assert outcome.column("kind") == [Kind.CLICK]
    (detail,) = (reject["detail"] for reject in outcome.rejects)
    assert '.query = "query.string"' in detail and '.geo = "geo.country"' in detail


def test_list_whose_objects_disagree_is_no_value_until_an_index_picks_one():
    record = impression(contexts=[{"page": 1}, {"terms": "a"}, {"terms": "b"}])
    assert decode([record], fields={"query": "contexts.terms"}).column("query") == []
    assert decode([record], fields={"query": "contexts[2].terms"}).column("query") == ["b"]


def test_ga4_request_and_click_both_find_their_items():
    def event(name, items):
        params = [{"key": "search_id", "value": {"string_value": "s1", "int_value": None}}]
        return {"event_name": name, "timestamp": START_S, "event_params": params, "items": items}

    items = [{"item_id": "p1"}, {"item_id": "p2", "item_name": "Gold"}]
    fields = {"type": "event_name", "request_id": "event_params.search_id.string_value"}
    fields |= {"ads": "items", "ad_id": "items.item_id", "title": "items.item_name"}
    types = {"request": "view_item_list", "click": "select_item"}
    records = [event("view_item_list", items), event("select_item", items[1:])]
    outcome = decode(records, fields=fields, types=types)
    assert outcome.column("title") == [None, "Gold", None]
    assert outcome.column("kind") == [Kind.IMPRESSION, Kind.IMPRESSION, Kind.CLICK]
    assert outcome.events[1]["pair"] == outcome.events[2]["pair"]


def test_title_mapped_to_the_page_is_refused(tmp_path):
    page = {"request_id": "r", "timestamp": START_S, "page": {"title": "Search"}}
    data = lines(
        [page | {"ads": [{"ad_id": "a", "name": "Steel"}, {"ad_id": "b", "name": "Gold"}]}]
    )
    with pytest.raises(ClickloomError, match=r'input\.fields\.title.*"ads\.name"'):
        read_bytes(tmp_path, data, fields={"title": "page.title"})
    assert read(tmp_path, "events", fields={"title": "ads.name"}).column("title") == [
        "Steel",
        "Gold",
    ]


def test_mapped_path_is_reported_unless_some_file_or_message_has_it(tmp_path):
    (tmp_path / "a").write_bytes(lines([impression(1)]))
    (tmp_path / "b").write_bytes(lines([impression(2, who={"id": "u"})]))
    fields = {"user_id": "who.id", "query": "serach.terms"}
    (warning,) = read(tmp_path, "a", "b", fields=fields).warnings
    assert 'input.fields.query = "serach.terms" matches nothing' in warning
    assert decode([impression(2, who={"id": "u"})], fields=fields).warnings == [warning]


def ubi_action(name, ordinal):
    attributes = {"object": {"object_id": "p"}, "position": {"ordinal": ordinal}}
    return {
        "action_name": name,
        "query_id": "q",
        "timestamp": START_S,
        "event_attributes": attributes,
    }


@pytest.mark.parametrize("ordinal", [0, {"index": 0}])
def test_ubi_impression_takes_its_query_from_a_query_record_in_any_file(tmp_path, ordinal):
    query = {"query_id": "q", "user_query": "watch", "timestamp": START_S}
    actions = [ubi_action("impression", ordinal), ubi_action("click", ordinal)]
    alone = read_bytes(tmp_path, lines(actions), "a", format="ubi")
    assert alone.column("query") == [None, None] and "no query record" in alone.warnings[0]
    (tmp_path / "b").write_bytes(lines([query]))
    for outcome in (
        read(tmp_path, "a", "b", format="ubi"),
        decode([query, *actions], format="ubi"),
    ):
        assert (outcome.column("query"), outcome.column("position")) == (["watch", None], [1, 0])
        assert outcome.warnings == []
