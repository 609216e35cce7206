import json
import re

import pytest
from msgspec import inspect

from clickloom_featurestore.settings.loading import known_settings, load_settings, make_settings
from clickloom_models.errors import ClickloomError


def load(folder, text, **environment):
    (folder / "clickloom.toml").write_text(text)
    return load_settings(folder, environment)


def test_variable_overrides_the_file_which_overrides_the_preset(tmp_path):
    text = 'preset = "paper"\n[counters]\nhalf_life = "1d"\nmemory = "1GiB"\n'
    settings = load(
        tmp_path,
        text,
        CLICKLOOM_COUNTERS__MEMORY="2MiB",
        CLICKLOOM_COUNTERS__POSITIONS="[1, 4]",
        CLICKLOOM_EMBEDDING__DIMENSION="8",
        CLICKLOOM_TEST_KAFKA="not a setting",
    )
    counters = settings.counters
    assert (counters.half_life.us, counters.prior_clicks) == (86_400_000_000, 0)
    assert (counters.memory.bytes, counters.positions) == (2 << 20, (1, 4))
    assert settings.embedding.dimension == 8


def test_file_saved_with_a_byte_order_mark_is_read(tmp_path):
    assert load(tmp_path, '\ufeff[join]\r\nwindow = "2h"\r\n').join.window.us == 7_200_000_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[counters]\nhalflife = "1d"', "Did you mean counters.half_life"),
        ('window = "1d"', "Did you mean join.window"),
        ("[join]\nwindow = 30", 'such as "30m"'),
        ('[join]\nwindow = "soon"', "join.window"),
        ("[counters]\npositions = [2, 3]", "start at 1"),
        ('[counters.families]\nx = ["colour"]', "unknown field 'colour'"),
        ('attributes = ["geo"]', "a field already"),
        ("[join", "not valid TOML"),
    ],
)
def test_mistake_is_named(tmp_path, text, message):
    with pytest.raises(ClickloomError, match=re.escape(message)):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('counters.half_life = "3M"', '"3m" for minutes, or "90d" for months - at `counters.half'),
        ('retention.log = "120 M"', '"3600d"'),
        ('counters.families.x = {fields = ["geo"], half_life = "1M"}', '"30d"'),
        ('join.window = "30 "', "no unit"),
        ('counters.memory = "512M"', '"512MiB" for powers of 1,024, or "512MB"'),
        ('train.memory = "1Gi"', '"1GiB"'),
    ],
)
def test_ambiguous_duration_or_size_is_refused(tmp_path, text, advice):
    with pytest.raises(ClickloomError, match=f"ambiguous.*{re.escape(advice)}"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ('input.format = "csv"', '"clickloom", "metarank" or "ubi"'),
        ('input.date_order = "DMY"', '"dmy", "mdy", "unknown" or "ymd"'),
        ("input.first_position = 2", '0, 1 or "format"'),
        (
            'input.types.tap = "click"',
            'a table (each key: "ad", "click", "impression" or "request"',
        ),
        ("model.bins = 1.5", "a whole number, at least 2 and at most 64"),
        ('model.trend = "maybe"', "true or false"),
        ('attributes = "age"', "a list of length at most 30 (each item: text)"),
        ("model.learning_rates = [2]", "(each item: a number, above 0 and at most 1)"),
        ('counters.families.x = {field = ["geo"]}', "half_life: a duration; ctr_by_position"),
    ],
)
def test_wrong_value_is_told_what_is_allowed(tmp_path, text, allowed):
    with pytest.raises(ClickloomError, match=f"must be .*{re.escape(allowed)}"):
        load(tmp_path, text)


def violations(kind):
    """For each choice and bound of a type: a value that breaks it, and what the error must show."""
    for choice in getattr(kind, "values", ()):
        yield "wrong", json.dumps(choice)
    for name, step in {"ge": -1, "gt": 0, "le": 1, "lt": 0}.items():
        if (bound := getattr(kind, name, None)) is not None:
            yield bound + step, f" {bound:.15g}"
    for name, step in {"min_length": -1, "max_length": 1}.items():
        if (bound := getattr(kind, name, None)) is not None:
            yield ("x" if isinstance(kind, inspect.StrType) else [1]) * (bound + step), f" {bound}"
    if pattern := getattr(kind, "pattern", None):
        yield "\n?", pattern
    yield from (([value], shown) for value, shown in inner(kind, "item_type"))
    yield from (({value: "x"}, shown) for value, shown in inner(kind, "key_type"))
    yield from inner(kind, "type")


def inner(kind, name):
    return violations(getattr(kind, name)) if hasattr(kind, name) else ()


def test_every_choice_and_bound_is_listed_when_broken():
    cases = [(key, *each) for key, field in known_settings() for each in violations(field.type)]
    assert len(cases) > 80
    for key, value, shown in cases:
        for name in reversed(key.split(".")):
            value = {name: value}
        with pytest.raises(ClickloomError, match=f"{key} must be .*{re.escape(shown)}"):
            make_settings(value)


def test_wrong_type_does_not_show_a_secret(tmp_path):
    with pytest.raises(ClickloomError, match="client must be a table") as raised:
        load(tmp_path, 'kafka.client = "sasl.password=swordfish"')
    assert "swordfish" not in str(raised.value)


def test_only_whole_unit_names_are_read(tmp_path):
    text = 'join = {window = "1.5 Hours", skew = "0", memory = "2 gb"}\ntrain.window = "30D"'
    join, train = (settings := load(tmp_path, text)).join, settings.train
    assert (join.window.us, join.skew.us, join.memory.bytes) == (5400e6, 0, 2e9)
    assert train.window.us == 30 * 86_400e6
    with pytest.raises(ClickloomError, match="such as"):
        load(tmp_path, 'join.memory = "800 megabits"')


def test_families_can_be_added_and_removed():
    given = {"geo_ad": {"fields": ["geo", "ad_id"], "half_life": "1h"}, "url": []}
    families = make_settings({"attributes": ["plan"], "counters": {"families": given}}).families
    assert families["geo_ad"].half_life == "1h"
    assert {"ad", "plan"} <= set(families)
    assert not {"url", "demographic"} & set(families)
