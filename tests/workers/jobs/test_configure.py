import tomllib

import pytest

from clickloom_featurestore.settings.loading import make_settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.configure import with_settings
from clickloom_workers.jobs.init import commented_settings

PASTED = '\n[join]\nwindow = "5m"\n\n[input.fields]  # ours\nquery = "q"\n'
SETTINGS = {
    "join.window": "2h",
    "input": {"fields": {"ad_id": ["sku", "item"], "ads.title": 'a "name"'}},
    "kafka.client": {"client.id": "me"},
    "model.trees": 4,
}


@pytest.mark.parametrize("text", ["", commented_settings(), commented_settings() + PASTED])
def test_settings_are_set_once_and_the_rest_of_the_file_is_kept(text):
    changed = with_settings(text, SETTINGS)
    settings = make_settings(tomllib.loads(changed))
    assert (settings.join.window, settings.model.trees) == ("2h", 4)
    assert settings.kafka.client == {"client.id": "me"}
    kept = {"query": "q"} if PASTED in text else {}
    assert settings.input.fields == kept | {"ad_id": ("sku", "item"), "ads.title": 'a "name"'}
    assert changed.count("## ") == text.count("## ")
    assert with_settings(changed, SETTINGS) == changed
    assert with_settings(changed, {"model.trees": 5}) == changed.replace("trees = 4", "trees = 5")


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {"counters.half_life": None}, '"none"'),
        ("", {"join.window": "soon"}, "join.window"),
        ('[model]\nexclude = [\n"a",\n]\n', {"model.exclude": ["b"]}, "Change it in that file"),
    ],
)
def test_setting_that_cannot_be_written_is_refused(text, settings, message):
    with pytest.raises(ClickloomError, match=message):
        with_settings(text, settings)
