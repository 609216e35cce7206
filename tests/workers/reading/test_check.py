import json
import tomllib

import pytest
from click.testing import CliRunner

from clickloom_featurestore.settings.loading import make_settings
from clickloom_workers.cli import check as command
from clickloom_workers.reading.check import check
from tests.workers.reading.samples import START_S, impression, lines, read, settings_with


def click(number, delay_s):
    return {"type": "click", "impression_id": f"i{number}", "timestamp": START_S + number + delay_s}


def test_rates_delays_and_window_follow_from_the_clicks(tmp_path):
    shown = [impression(n, position=1 + n % 2, request_id=n, extra={"a": 1}) for n in range(8)]
    by_pair = {"type": "click", "request_id": 4, "ad_id": "a1", "timestamp": START_S + 34}
    clicks = [click(0, 10), click(0, 500), click(2, 20), by_pair, click(1, 3000), click(99, 0)]
    (tmp_path / "a").write_bytes(lines(clicks))
    (tmp_path / "b").write_bytes(lines([*shown, {"type": "sale"}, impression(position="top")]))
    result = check([tmp_path])
    assert (result.impressions, result.clicks, result.ignored_types) == (8, 6, {"sale": 1})
    assert [(each.cause, each.records) for each in result.rejected] == [("bad position", 1)]
    assert [(at.position, at.click_rate) for at in result.positions] == [(1, 0.75), (2, 0.25)]
    assert (result.join_rate, result.in_window_rate) == (0.8, 0.6)
    assert [result.click_delays_s[name] for name in ("min", "median", "max")] == [10, 25, 3000]
    assert (result.first_time.timestamp(), result.last_time.timestamp()) == (
        START_S,
        START_S + 3001,
    )
    assert result.suggested_settings == {"join.window": "2h"}
    assert result.files[1].unused == ["extra.a"]


PAGE = {"event": "search", "search_id": "s", "ts": START_S, "results": [{"id": "a"}, {"id": "b"}]}
TAP = {"event": "tap", "search_id": "s", "ts": START_S + 5, "product": {"sku": "b"}}


@pytest.mark.parametrize(
    "data",
    [
        lines([PAGE, TAP]),
        f"Event Time;Item ID;Rank;Is Click\n{START_S};a;0;no\n{START_S};b;1;yes\n".encode(),
        lines(
            [
                {
                    "event": "ranking",
                    "id": "r",
                    "timestamp": START_S,
                    "items": [{"id": 1}, {"id": 2}],
                },
                {
                    "event": "interaction",
                    "type": "click",
                    "ranking": "r",
                    "item": 2,
                    "timestamp": START_S,
                },
            ]
        ),
    ],
    ids=["nested", "table", "metarank"],
)
def test_following_the_suggestions_reads_the_file(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    toml = ""
    assert check([tmp_path / "a"]).files[0].refusal
    for _ in range(3):
        result = check([tmp_path / "a"], make_settings(tomllib.loads(toml)))
        new = {key: value for key, value in result.suggested_settings.items() if key not in toml}
        toml += "".join(f"{key} = {json.dumps(value)}\n" for key, value in new.items())
    assert [(at.position, at.clicks) for at in result.positions] == [(1, 0), (2, 1)]
    assert result.rejected == []


def test_blank_file_has_nothing_to_report(tmp_path):
    (tmp_path / "a").touch()
    result = check([tmp_path / "a"], settings_with())
    assert (result.impressions, result.join_rate, result.first_time) == (0, None, None)


def test_command_prints_settings_to_paste_and_changes_nothing(make_project, tmp_path):
    project = make_project()
    (tmp_path / "a").write_text(f"ts,sku,position,clicked,\x1b[2J\n{START_S},a,1,1,x\n")
    result = CliRunner().invoke(command.check, [str(tmp_path / "a")], obj=project.folder)
    suggested = tomllib.loads(result.stdout.partition("Suggested for clickloom.toml:")[2])
    assert suggested == {"input": {"fields": {"timestamp": "ts", "ad_id": "sku"}}}
    assert (result.exit_code, "\x1b" in result.stdout) == (1, False)
    assert [path.name for path in project.folder.iterdir()] == ["clickloom.toml"]


def suggested_for(tmp_path, records):
    (tmp_path / "a").write_bytes(lines(records))
    return check([tmp_path / "a"]).suggested_settings


def test_suggestion_that_would_lose_the_records_is_left_out(tmp_path):
    records = [
        {"schema": {"type": "struct"}, "payload": impression(n, type=None)} for n in range(3)
    ]
    names = ("timestamp", "impression_id", "ad_id", "position")
    assert suggested_for(tmp_path, records) == {f"input.fields.{n}": f"payload.{n}" for n in names}


def test_one_check_finds_the_type_and_takes_no_title_from_the_page(tmp_path):
    products = [{"product_id": "p1", "name": "Steel"}, {"product_id": "p2", "name": "Gold"}]
    record = {"type": "track", "event": "Product List Viewed", "timestamp": START_S}
    record |= {"context": {"page": {"title": "Search"}, "device": {"type": "ios"}}}
    record |= {"properties": {"search_id": "s", "products": products}}
    tap = record | {
        "event": "Product Clicked",
        "properties": {"search_id": "s", "product_id": "p2"},
    }
    suggested = suggested_for(tmp_path, [record, tap])
    settings = tomllib.loads("".join(f"{k} = {json.dumps(v)}\n" for k, v in suggested.items()))
    assert read(tmp_path, "a", **settings["input"]).column("title") == ["Steel", "Gold", None]


def test_part_of_an_object_is_suggested_for_a_field_of_its_name(tmp_path):
    suggested = suggested_for(tmp_path, [impression(geo={"city": "Lyon", "country": "FR"})])
    assert suggested == {"input.fields.geo": "geo.country"}
