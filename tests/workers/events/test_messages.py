import json
import random

import pytest

from clickloom_models.hashing import combine_each, hash_strings
from clickloom_models.strings import Strings
from clickloom_workers.events.batch import Kind
from clickloom_workers.events.json_records import JsonRecords
from clickloom_workers.events.limits import MAX_ADS, MAX_DEPTH, MAX_RECORD_BYTES, MAX_TEXT_BYTES
from clickloom_workers.events.messages import MessageDecoder
from tests.workers.reading.samples import (
    START_S,
    START_US,
    Outcome,
    decode,
    encoded,
    impression,
    mixed_records,
    settings_with,
)


def request(ads, **fields):
    return {"type": "request", "request_id": "r", "timestamp": START_S, "ads": ads} | fields


def with_raw(value, name="extra"):
    return encoded(impression())[:-1] + b', "%s": %s}' % (name.encode(), value)


def test_impression_has_both_identities_and_tidy_text():
    record = impression(0, request_id="r", query=" Metal  Watch\u00a0", title="", geo=" ", age=34)
    ids, requests, ads = (hash_strings(Strings.of([text])) for text in ("i0", "r", "a1"))
    numbers = {"kind": 1, "time_us": START_US, "id": ids[0], "pair": combine_each(requests, ads)[0]}
    texts = {"impression_id": "i0", "request_id": "r", "ad_id": "a1", "query": "Metal  Watch"}
    assert decode([record]).events == [numbers | texts | {"position": 1, "age": "34"}]


def test_ids_are_text_with_all_their_digits():
    ids = [7, "7", 7.0, "007", "{A-1}", 2**64 + 1, 10**50 + 1]
    expected = ["7", "7", "7", "007", "{A-1}", str(2**64 + 1), str(10**50 + 1)]
    assert decode([impression(ad_id=each) for each in ids]).column("ad_id") == expected


def test_list_attribute_is_its_sorted_items():
    records = [impression(interests=each) for each in (["golf", "art"], [2, 1], [], "b,a")]
    assert decode(records).column("interests") == ["art,golf", "1,2", None, "b,a"]


def test_ads_of_a_request_inherit_its_fields_and_may_have_their_own():
    own = {"ad_id": "b", "position": 9, "impression_id": "i", "query": "own", "clicked": True}
    outcome = decode(
        [request([{"ad_id": "a", "query": ""}, own, "c", 4], query="q", impression_id="page")]
    )
    assert outcome.column("ad_id") == ["a", "b", "c", "4", "b"]
    assert outcome.column("position") == [1, 9, 3, 4, 0]
    assert outcome.column("query") == ["q", "own", "q", "q", None]
    assert outcome.column("impression_id") == [None, "i", None, None, "i"]


def test_labelled_records_with_no_id_are_named_by_their_place():
    page = request([{"ad_id": "a"}, {"ad_id": "b", "clicked": 1}], request_id=None)
    outcome = decode([impression(impression_id=None, clicked=0), page])
    assert outcome.column("impression_id") == ["offset 0", "offset 1/1", "offset 1/2", "offset 1/2"]


@pytest.mark.parametrize(
    ("record", "default_kind", "kinds"),
    [
        (impression(type=None), None, [Kind.IMPRESSION]),
        (request(["a"], type=None), Kind.IMPRESSION, [Kind.IMPRESSION]),
        ({"impression_id": "i", "timestamp": START_S}, None, []),
        ({"impression_id": "i", "timestamp": START_S}, Kind.CLICK, [Kind.CLICK]),
        ({"ad_id": "a", "title": "t"}, None, [Kind.AD]),
        (impression(type=None), Kind.CLICK, [Kind.CLICK]),
        (impression(type=" \uff29mpression"), Kind.CLICK, [Kind.IMPRESSION]),
        (impression(type=None, position=None, query="q"), None, []),
        (impression(type="click", ads=["a", "b"]), None, [Kind.CLICK]),
    ],
)
def test_kind_comes_from_the_type_then_the_topic_then_the_fields(record, default_kind, kinds):
    assert decode([record], default_kind=default_kind).column("kind") == kinds


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (b"", "empty message"),
        (b'{"query": "\xff"}', "invalid UTF-8"),
        (b'{"query": "cut', "invalid JSON"),
        (b'{"a": 1} {"a": 2}', "invalid JSON"),
        (b'{"a": tru}', "invalid JSON"),
        ([impression()], "not a JSON object"),
        (impression(timestamp=None), "no timestamp"),
        (impression(timestamp="soon"), "bad timestamp"),
        (impression(timestamp=0), "timestamp before 1990"),
        (impression(timestamp="2100-01-01"), "timestamp after 2099"),
        ({"type": "ad", "ad_id": "a", "timestamp": "2099-01-01"}, "ad dated in the future"),
        (impression(timestamp="03/04/2026"), "ambiguous date"),
        (impression(position=None), "no position"),
        (impression(position=1.5), "bad position"),
        (impression(position=2**31), "bad position"),
        (impression(position=0), "position 0"),
        (impression(ad_id=""), "no ad_id"),
        (impression(ad_id={"sku": 1}), "object or list in place of text"),
        (impression(user_id=[1, 2]), "object or list in place of text"),
        (impression(impression_id=None), "no identity"),
        (impression(clicked="maybe"), "bad clicked"),
        (request("a"), "no ads"),
        (request(["a", {"title": "t"}]), "no ad_id"),
        (request(["a"] * (MAX_ADS + 1)), "too many ads"),
        (impression(title="x" * (MAX_TEXT_BYTES + 1)), "text too long"),
        (with_raw(b"[" * MAX_DEPTH + b"]" * MAX_DEPTH), "nested too deeply"),
        (with_raw(b"[" * 1_000_000 + b"]" * 1_000_000), "nested too deeply"),
        (impression(extra="x" * MAX_RECORD_BYTES), "record too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_message_is_rejected_alone(record, cause):
    outcome = decode([impression(1), None, record, impression(2)])
    assert outcome.column("impression_id") == ["i1", "i2"]
    assert (outcome.causes, outcome.ignored) == ([cause], 1)
    assert outcome.rejects[0]["place"] == "offset 2"
    assert outcome.rejects[0]["record"] == encoded(record)[:MAX_RECORD_BYTES]


def test_records_at_the_limits_are_read():
    deep = with_raw(b"[" * (MAX_DEPTH - 1) + b"]" * (MAX_DEPTH - 1))
    outcome = decode([deep, impression(title="[" * MAX_TEXT_BYTES), request(["a"] * MAX_ADS)])
    assert (len(outcome.events), outcome.rejects) == (2 + MAX_ADS, [])


@pytest.mark.parametrize(
    ("value", "title"),
    [
        (b"NaN", None),
        (b"1e999", None),
        (rb'"cut \ud83d"', "cut \ufffd"),
        (rb'"\ud83d\ude00"', "😀"),
    ],
)
def test_what_other_json_writers_emit_is_read(value, title):
    assert decode([with_raw(value, "title")]).column("title") == [title]


def test_indented_message_is_one_record():
    assert len(decode([json.dumps(impression(), indent=2).encode()]).events) == 1


def test_unknown_type_and_empty_page_are_ignored_whatever_they_hold():
    outcome = decode([{"type": "sale", "title": "x" * 10**5, "timestamp": "?"}, request([])])
    assert (outcome.events, outcome.rejects, outcome.ignored) == ([], [], 2)


def test_terminal_escapes_in_a_value_stay_text_in_its_message():
    (reject,) = decode([impression(position="\x1b[2J\x9b\u202e")]).rejects
    assert reject["detail"].isprintable()


def test_events_name_their_message_and_good_ones_need_no_place():
    values = [None, encoded(request(["a", "b"])), encoded(impression())]
    batch = MessageDecoder(settings_with()).decode(values, place=None, default_kind=None)
    assert batch.events["record"].to_list() == [1, 1, 2]


@pytest.mark.parametrize("seed", range(3))
def test_order_and_batching_change_nothing(seed):
    records, rng = mixed_records(seed, 150), random.Random(seed)
    expected, outcome = decode(records).unordered(), Outcome()
    rng.shuffle(records)
    while records:
        decoder = MessageDecoder(settings_with())
        for size in rng.choices([0, 1, 2, 20], k=3):
            outcome.commit(decoder.decode(list(map(encoded, records[:size])), str, None))
            del records[:size]
    assert outcome.unordered() == expected


def damaged(line, rng):
    pieces = [*(bytes([byte]) for byte in b'"\\{}[],:\t\r\0\xff 0-.e'), rb"\ud83d", rb"\ude00", b""]
    for _ in range(rng.randint(0, 3)):
        at = rng.randrange(len(line))
        line = line[:at] + rng.choice(pieces) + line[at + rng.randint(0, 1) :]
    return line


def test_damaged_messages_read_as_pythons_own_parser_reads_them(seed=0, count=3000):
    rng = random.Random(seed)
    line = encoded(impression(title='é😀 "a" \\ b' * 3, extra=[{"a": [1.5, None]}, "x"]))
    values = [damaged(line, rng) for _ in range(count)]
    batch = MessageDecoder(settings_with()).decode(values, str, None)
    titles = dict(batch.events.select("record", "title").rows())
    causes = dict(batch.rejects.select("place", "cause").rows())
    assert len(titles) + len(causes) + batch.ignored == count
    for at, value in enumerate(values):
        try:
            title = json.loads(value.decode(), strict=False).get("title")
        except ValueError:
            assert causes[str(at)] in ("invalid JSON", "invalid UTF-8")
            continue
        assert not causes.get(str(at), "").startswith("invalid")
        if at in titles and title:
            whole = title.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            assert titles[at] == whole.strip()


def test_impression_and_click_stamped_after_the_clock_are_events():
    stamp = "2099-12-31T23:59:59Z"
    click = {"type": "click", "impression_id": "i", "timestamp": stamp}
    outcome = decode([impression(timestamp=stamp), click])
    assert [event["time_us"] for event in outcome.events] == [4_102_444_799_000_000] * 2


def test_message_on_which_a_library_fails_is_rejected_alone():
    def parse(numbers, values):
        if b"poison" in values:
            raise OverflowError
        return JsonRecords(lambda _: True).parse(numbers, values)

    values = [encoded(request(["a"])), None, b"poison", *(encoded(impression(n)) for n in range(4))]
    batch = MessageDecoder(settings_with(), None, parse).decode(values, str, None)
    assert (batch.events["record"].to_list(), list(batch.rejected_at)) == ([0, 3, 4, 5, 6], [2])
