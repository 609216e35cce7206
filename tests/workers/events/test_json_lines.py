import json
import random

import pytest

from clickloom_workers.events.json_lines import JsonLines
from clickloom_workers.events.layouts import layout_of
from tests.workers.reading.samples import lines, settings_with


def read(records, **input_settings):
    return JsonLines(layout_of(settings_with(**input_settings))).read(lines(records))


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (b"100", "100"),
        (b"100.0", "100"),
        (b"-0.250", "-0.25"),
        (b"1.7723592E9", "1772359200"),
        (b"1e-7", "0.0000001"),
        (b"1.2345678901234568E18", "1.2345678901234568e+18"),
        (b"-1.2345678901234568E18", "-1.2345678901234568e+18"),
        (b"false", "false"),
        (rb'"\u00e9\u6771\/\t\\"', "é東/\t\\"),
        (rb'[ "\u00e9\"",1.50,NaN,{"k" :[ ]}]', '["é\\"", 1.5, null, {"k": []}]'),
        (b'"first", "title": "second"', "first"),
    ],
)
def test_value_has_one_text_however_it_is_written(written, text):
    titles = read([b'{"title":%s}' % written, {}, {"title": "next"}]).columns["title"]
    assert titles.to_list() == [text, None, "next"]


@pytest.mark.parametrize(
    "value",
    [b"01", b"1.", b"-", b"1e", b"-NaN", b"nul", b"[1,]", b"[1}", b"{1:2}", rb'"\x"', rb'"\u12"'],
)
def test_fault_in_a_value_that_is_not_read_still_rejects_its_line(value):
    records = read([b'{"title": "a", "other": %s}' % value, {"title": "b"}])
    assert "at character" in records.faults[0].detail
    assert records.columns["title"].to_list() == ["b"]


def test_key_is_found_with_or_without_escapes():
    records = [json.dumps({"広告": 1}).encode(), '{"広告": 2}'.encode()]
    assert read(records, fields={"ad_id": "広告"}).columns["ad_id"].to_list() == ["1", "2"]


def test_wanted_key_is_found_after_more_keys_than_are_remembered():
    records = read([*({f"k{at}": 1} for at in range(6000)), {"Ad ID": "a"}])
    assert records.columns["ad_id"][-1] == "a"


def test_ads_given_twice_stay_with_their_record():
    records = read([b'{"ads": "x", "ads": ["a"], "ads": ["b"]}', {"ads": ["c"]}, {}])
    assert (list(records.ad_counts), list(records.ads["ad_id"])) == ([2, 1, -1], ["a", "b", "c"])


@pytest.mark.parametrize("ascii_only", [True, False])
def test_texts_of_any_length_read_as_written(ascii_only):
    rng = random.Random(0)
    texts = ["".join(rng.choices('ab "\\\n\0é東😀', k=rng.randrange(20))) for _ in range(600)]
    pairs = zip(texts[::2], texts[1::2], strict=True)
    records = [json.dumps({"query": q, "title": t}, ensure_ascii=ascii_only) for q, t in pairs]
    columns = read(map(str.encode, records)).columns
    assert (list(columns["query"]), list(columns["title"])) == (texts[::2], texts[1::2])


@pytest.mark.parametrize("ad", [None, {}, {"unread": 1}, {"ad_id": None}])
def test_ads_with_no_value_at_all_are_counted(ad):
    records = read([{"ads": [ad, ad]}, {}])
    assert (list(records.ad_counts), list(records.ads["ad_id"])) == ([2, -1], [None, None])
