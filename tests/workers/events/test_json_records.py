import json
import random

import pytest

from clickloom_workers.events import json_records
from clickloom_workers.events.json_records import JsonRecords
from clickloom_workers.events.layouts import layout_of
from clickloom_workers.events.mapping import Mapper
from tests.workers.reading.samples import decode, encoded, impression, settings_with


def read(records, **input_settings):
    layout = layout_of(settings_with(**input_settings))
    texts = list(map(encoded, records))
    return Mapper(layout).map(JsonRecords(layout.reads).parse(range(len(texts)), texts))


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (b"100", "100"),
        (b"100.0", "100"),
        (b"-0.250", "-0.25"),
        (b"1.7723592E9", "1772359200"),
        (b"1.2345678901234568E18", "1.2345678901234568e+18"),
        (b"false", "false"),
        (rb'"\u00e9\u6771\/\t\\"', "é東/\t\\"),
        (rb'[ "\u00e9",1.50]', "1.5,é"),
    ],
)
def test_value_has_one_text_however_it_is_written(written, text):
    titles = read([b'{"title":%s}' % written, {}, {"title": "next"}]).rows["title"]
    assert titles.to_list() == [text, None, "next"]


@pytest.mark.parametrize(
    "value",
    [b"01", b"1.", b"-", b"1e", b"-NaN", b"nul", b"[1,]", b"[1}", b"{1:2}", rb'"\x"', rb'"\u12"'],
)
def test_fault_in_a_value_that_is_not_read_still_rejects_its_line(value):
    records = read([{"title": "b", "other": 1}, b'{"title": "a", "other": %s}' % value])
    assert records.faults[1].cause == "invalid JSON"
    assert records.rows["title"].to_list() == ["b"]


@pytest.mark.parametrize("key", ["広告", 'a "b"'])
def test_key_is_found_with_or_without_escapes(key):
    records = [json.dumps({key: at}, ensure_ascii=bool(at)).encode() for at in (0, 1)]
    assert read(records, fields={"ad_id": key}).rows["ad_id"].to_list() == ["0", "1"]


def test_wanted_key_is_found_after_more_keys_than_are_remembered():
    records = read([*({f"k{at}": 1} for at in range(6000)), {"Ad ID": "a"}])
    assert records.rows["ad_id"][-1] == "a"


@pytest.mark.parametrize("ascii_only", [True, False])
def test_texts_read_as_written_by_the_typed_decoder_and_beside_a_bad_record(
    ascii_only, monkeypatch
):
    monkeypatch.setattr(json_records, "SLICE_RECORDS", 100)
    rng = random.Random(0)
    texts = ["".join(rng.choices('ab "\\\né東😀', k=rng.randrange(20))) for _ in range(300)]
    records = [json.dumps({"query": text}, ensure_ascii=ascii_only).encode() for text in texts]
    assert read([*records[:150], b"{", *records[150:]]).rows["query"].to_list() == texts


@pytest.mark.parametrize("ad", [None, {}, {"unread": 1}, {"ad_id": None}])
def test_ads_with_no_value_at_all_are_counted(ad):
    records = read([{"ads": [ad, ad]}, {}])
    assert (list(records.rows["ads"]), list(records.ads["ad_id"])) == ([2, -1], [None, None])


def test_kafka_connect_decimal_is_read_by_the_schema_beside_it():
    name = "org.apache.kafka.connect.data.Decimal"
    field = {"field": "ad_id", "type": "bytes", "name": name, "parameters": {"scale": "2"}}
    record = {"schema": {"fields": [field]}, "payload": impression(ad_id="Cq7E")}  # 700100
    fields = {name: f"payload.{name}" for name in impression()}
    assert decode([record] * 2, fields=fields).column("ad_id") == ["7001"] * 2
