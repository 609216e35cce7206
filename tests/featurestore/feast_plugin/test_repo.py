import http.client
import json
import os
from contextlib import contextmanager

import pytest
from feast import FeatureStore
from feast.types import Float64

from clickloom_featurestore.feast_plugin.repo import create_repo
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError
from infra.redis_server import HOST, free_port, wait_for_port
from tests.conftest import new_project
from tests.processes import Process, run
from tests.trained import keys_of

OWN_VIEW = """
from feast import Field
from feast.on_demand_feature_view import on_demand_feature_view
from feast.types import Float64

@on_demand_feature_view(
    sources=[clickloom["ad_stats"]], schema=[Field(name="twice", dtype=Float64)], mode="python"
)
def doubled(inputs: dict) -> dict:
    return {"twice": [2 * count for count in inputs["ad_impressions"]]}
"""


def feast(folder, *arguments):
    result = run(["feast", "-c", folder, *arguments])
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def feast_server(folder, *arguments):
    port = free_port()
    command = ["feast", "-c", folder, *arguments, "--host", HOST, "--port", str(port)]
    with Process(command, stdout=os.devnull) as process:
        try:
            wait_for_port(port, process)

            def ask(path, body=None):
                connection = http.client.HTTPConnection(HOST, port, timeout=60)
                headers = {"content-type": "application/json"}
                connection.request(
                    "POST" if body else "GET", path, body and json.dumps(body), headers
                )
                response = connection.getresponse()
                assert response.status == 200, response.read()
                return response.read()

            yield ask
        finally:
            process.terminate()
            process.wait()


def test_views_follow_the_families_and_have_descriptions(tmp_path, capfd):
    create_repo(new_project(tmp_path))
    project = new_project(
        tmp_path, {"counters.families.url": [], "counters.families.geo_ad": ["geo", "ad_id"]}
    )
    with pytest.raises(ClickloomError, match="feast apply"):
        FeatureStore(str(tmp_path)).get_online_features(["url_stats:url_coec"], {"ad_id": ["a"]})
    create_repo(project)
    assert capfd.readouterr() == ("", "")
    store = FeatureStore(str(tmp_path))
    views = {view.name: view for view in store.list_feature_views()}
    served = {f"{name}_stats" for name in project.settings.families}
    served |= {"similarity", "lexical", "prediction"}
    assert views.keys() == served | {"text_similarity", "smoothed_coec", "position_exposure"}
    assert "url_stats" not in views
    service = store.get_feature_service("click_features")
    assert {projection.name for projection in service.feature_view_projections} == served
    assert all(view.description for view in views.values())
    assert sorted(views["geo_ad_stats"].join_keys) == ["ad_id", "user_id"]
    assert {feature.dtype for feature in views["geo_ad_stats"].features} == {Float64}


def test_a_users_files_and_registry_are_left_alone(make_project, caplog):
    project = make_project()
    files = {"features.py": "# mine\n", "feature_store.yaml": "project: mine\nregistry: own.db\n"}
    for name, text in files.items():
        (project.folder / name).write_text(text)
    create_repo(project)
    assert {name: (project.folder / name).read_text() for name in files} == files
    assert not (project.folder / "own.db").exists() and "another online store" in caplog.text


def test_a_moved_copy_serves_its_own_state_from_any_directory(copied, shown, monkeypatch):
    moved = copied.rename(copied.with_name("my-project"))
    assert str(copied.parent.parent).encode() not in (moved / "data/registry.db").read_bytes()
    monkeypatch.chdir(moved.parent)
    store, rows = FeatureStore("my-project"), keys_of(shown[-1:])
    assert store.get_online_features(["prediction:model_version"], rows).to_dict()[
        "model_version"
    ] == [1]


def test_feasts_commands_work_and_teardown_keeps_the_state(copied, shown):
    with (copied / "features.py").open("a") as file:
        file.write(OWN_VIEW)
    plan = feast(copied, "plan")
    assert "doubled" in plan and "ad_stats" not in plan
    feast(copied, "apply")
    create_repo(Project.open(copied))  # as a second `clickloom init`: the user's view stays
    entities = {key: [value] for key, value in keys_of(shown[-1:])[0].items()}
    features = ["ad_stats:ad_impressions", "prediction:click_probability", "doubled:twice"]
    expected = FeatureStore(str(copied)).get_online_features(features, entities).to_dict()
    assert expected["twice"] == [2 * expected["ad_impressions"][0]]
    with feast_server(copied, "serve", "--workers", "2") as ask:
        reply = json.loads(
            ask("/get-online-features", {"features": features, "entities": entities})
        )
        whole = ask(
            "/get-online-features", {"feature_service": "click_features", "entities": entities}
        )
    columns = (result["values"] for result in reply["results"])
    assert dict(zip(reply["metadata"]["feature_names"], columns, strict=True)) == expected
    assert len(json.loads(whole)["results"]) > 120
    with feast_server(copied, "ui") as ask:
        assert b"<html" in ask("/").lower()
        assert b"query_ad_stats" in ask("/api/v1/feature_views?project=clickloom")
    feast(copied, "teardown")
    assert FeatureStore(str(copied)).list_feature_views() == []
    kept = OnlineReader(Project.open(copied)).read(entities)
    assert kept.values[kept.names.index("ad_impressions")].tolist() == expected["ad_impressions"]
