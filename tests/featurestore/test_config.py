import re

import pytest

from clickloom_featurestore.config import load_settings, make_settings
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


def test_families_can_be_added_and_removed():
    given = {"geo_ad": {"fields": ["geo", "ad_id"], "half_life": "1h"}, "url": []}
    families = make_settings({"attributes": ["plan"], "counters": {"families": given}}).families
    assert families["geo_ad"].half_life == "1h"
    assert {"ad", "plan"} <= set(families)
    assert not {"url", "demographic"} & set(families)
