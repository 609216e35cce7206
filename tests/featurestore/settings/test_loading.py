import re

import pytest

from clickloom_featurestore.settings.loading import load_settings, make_settings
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
