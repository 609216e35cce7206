import pytest

from clickloom_models.errors import ClickloomError
from clickloom_workers.events.batch import Kind
from tests.workers.reading.samples import START_S, decode, impression, lines, read_bytes


def test_nested_names_types_and_positions_from_zero_map_to_ours():
    theirs = {"ev": "VIEW", "meta": {"Id": "i1", "at": START_S + 1}, "item": {"sku": "a1"}, "n": 0}
    fields = {"type": "ev", "impression_id": "meta.id", "timestamp": "meta.at"}
    fields |= {"ad_id": "item.sku", "position": "n"}
    mapped = decode([theirs], fields=fields, types={"impression": "view"}, first_position=0)
    assert mapped.events == decode([impression(1)]).events


def test_dotted_name_may_be_a_column_or_a_flat_key(tmp_path):
    table = f"Item.SKU,Position,Time Stamp,impressionId\na1,1,{START_S + 1},i1\n"
    flat = impression(ad_id=None, **{"item.sku": "a1"})
    fields, expected = {"ad_id": "item.sku"}, decode([impression()]).events
    assert read_bytes(tmp_path, table, fields=fields).events == expected
    assert decode([flat], fields=fields).events == expected


def test_field_may_have_several_names_and_ours_is_the_last():
    records = [impression(a="1", b="2"), impression(a=" ", b="2"), impression()]
    assert decode(records, fields={"ad_id": ["a", "b"]}).column("ad_id") == ["1", "2", "a1"]


def test_name_of_ours_that_means_something_else_is_not_read_as_ours():
    record = impression(type="banner", description="Steel", query={"language": "en"})
    fields = {"type": "", "title": "description", "query": "query.text"}
    (event,) = decode([record], fields=fields).events
    assert (event["title"], event.get("description"), event.get("query")) == ("Steel", None, None)


@pytest.mark.parametrize("names", [{"ad_id": "page.hits.id"}, {"ads.ad_id": "id"}])
def test_ads_may_be_in_a_nested_list_under_other_names(names):
    record = {"id": "r", "timestamp": START_S, "page": {"hits": [{"id": "a"}, "b"]}}
    outcome = decode([record], fields={"ads": "page.hits", "request_id": "id"} | names)
    assert (outcome.column("ad_id"), outcome.column("request_id")) == (["a", "b"], ["r", "r"])


def test_lists_of_ads_under_two_names_keep_their_requests():
    pages = [{"hits": ["a"]}, {"ads": ["b", "c"]}, {"hits": ["d"], "ads": ["unread"]}]
    records = [page | {"request_id": at, "timestamp": START_S} for at, page in enumerate(pages)]
    outcome = decode(records, fields={"ads": "hits"})
    assert (outcome.column("ad_id"), outcome.column("request_id")) == (list("abcd"), list("0112"))


def test_value_of_another_shape_spoils_only_its_record():
    records = [impression(ad_id=None, item=item) for item in ({"sku": "a"}, "b", [1])]
    outcome = decode(records, fields={"ad_id": "item.sku"})
    assert (outcome.column("ad_id"), outcome.causes) == (["a"], ["no ad_id"] * 2)


def test_unknown_field_names_the_nearest():
    with pytest.raises(ClickloomError, match="Did you mean user_id"):
        decode([], fields={"userid": "uid"})


def named(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def test_metarank_events_read_as_ours():
    stamp = {"timestamp": str(START_S * 1000)}
    ranking = {"id": "r", "user": "u", "fields": named(query="q", interests=["b", "a"])}
    items = [{"id": "a", "fields": named(relevancy=1.5)}, {"id": "b", "fields": named(title="B")}]
    theirs = [
        {"event": "item", "id": "1", "item": "a", "fields": named(title="A", brand="v")},
        {"event": "ranking", "items": items} | ranking,
        {"event": "interaction", "id": "2", "type": "click", "ranking": "r", "item": "b"},
        {"event": "interaction", "id": "3", "type": "purchase", "ranking": "r", "item": "b"},
        {"event": "user", "id": "4", "user": "u", "fields": named(age=30)},
    ]
    ours = [
        {"type": "ad", "ad_id": "a", "title": "A", "advertiser_id": "v"},
        {"request_id": "r", "user_id": "u", "query": "q", "interests": "a,b"}
        | {"ads": ["a", {"ad_id": "b", "title": "B"}]},
        {"type": "click", "request_id": "r", "ad_id": "b"},
    ]
    fields = {"advertiser_id": "fields.brand"}
    outcome = decode([each | stamp for each in theirs], format="metarank", fields=fields)
    assert (outcome.events, outcome.ignored) == (decode([each | stamp for each in ours]).events, 2)


@pytest.mark.parametrize(("first_position", "position"), [("format", 3), (1, 2)])
def test_ubi_actions_read_as_ours(first_position, position):
    attributes = {"object": {"object_id": 7}, "position": {"ordinal": 2}}
    query = {"query_id": "r", "client_id": "c", "user_query": "q", "timestamp": START_S}
    event = query | {"user_id": "", "event_attributes": attributes}
    actions = [event | {"action_name": name} for name in ("impression", "click", "on_hover")]
    records = [{"index": {"_index": "ubi_events"}}, query, *actions]
    outcome = decode(
        records, format="ubi", default_kind=Kind.IMPRESSION, first_position=first_position
    )
    ours = {"request_id": "r", "ad_id": "7", "timestamp": START_S}
    expected = decode(
        [ours | {"position": position, "query": "q", "user_id": "c"}, ours | {"type": "click"}]
    )
    assert (outcome.events, outcome.ignored) == (expected.events, 3)


def test_ubi_file_with_no_ordinal_0_is_refused_until_the_setting_says(tmp_path):
    def shown(number):
        attributes = {"object": {"object_id": number}, "position": {"ordinal": 1 + number % 2}}
        event = {"action_name": "impression", "query_id": "r", "timestamp": START_S}
        return event | {"event_attributes": attributes}

    data = lines(map(shown, range(40)))
    with pytest.raises(ClickloomError, match=r"20 impressions at position 1.*first_position"):
        read_bytes(tmp_path, data, format="ubi")
    for top, positions in ((0, {2, 3}), (1, {1, 2})):
        outcome = read_bytes(tmp_path, data, format="ubi", first_position=top)
        assert set(outcome.column("position")) == positions
