"""Every page's commands and code, taken from the page and run in its order."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pytest
from feast import FeatureStore

from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.registry import Registry
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.init import init_project
from clickloom_workers.training.health import read_health
from infra.redis_server import HOST, free_port
from tests.conftest import clickloom, wait_until
from tests.infra.topics import kafka_settings, produce_lines
from tests.manual.pages import PAGES, blocks, steps
from tests.processes import run
from tests.verify import logged_impressions

BUCKET = "s3://bucket/ads?region=eu-west-1"
KEYS = {"user_id": ["u1"], "query": ["metal watch"], "ad_id": ["a1"]}
FIELDS = ["impression_id", "timestamp", "position", "query", "user_id", "ad_id", "title"]
OWN_VIEW = """
from feast import Entity, FeatureView, Field, FileSource, ValueType
from feast.types import Int64

ad = Entity(name="ad", join_keys=["ad_id"], value_type=ValueType.STRING)
source = FileSource(path="budgets.parquet", timestamp_field="at")
schema = [Field(name="budget", dtype=Int64)]
budgets = FeatureView(name="budgets", entities=[ad], schema=schema, source=source)
"""


def block(page, language):
    return next(text for kind, text in blocks(page) if kind == language)


def clicks_of(shown):
    return shown.filter("clicked").select("impression_id", pl.col("timestamp").dt.offset_by("7s"))


def lines_of(rows):
    return rows.write_ndjson().splitlines()


def impressions_in(folder):
    return Project.open(Path(folder)).manifest().event_counts.impressions


def on_kafka(project, broker):
    """Gives the project a topic, and returns a function that sends labelled rows to it."""
    topic = broker.create_topic(2)
    settings = kafka_settings(broker, topic, topic) | {"kafka.group_id": topic}
    with (project.folder / "clickloom.toml").open("a") as file:
        file.writelines(f'{key} = "{value}"\n' for key, value in settings.items())
    return lambda rows: produce_lines(
        broker, [(topic, line) for line in lines_of(rows.select(*FIELDS, "clicked"))]
    )


@pytest.fixture(scope="module")
def made(shown, tmp_path_factory):
    """A poor model, blind to queries, and 2,000 impressions that came after it."""
    project = init_project(tmp_path_factory.mktemp("made"))
    rows, file = shown.select(*FIELDS, "advertiser_id", "clicked"), project.folder / "log.csv"
    rows.head(4000).write_csv(file)
    ingest(project, [file])
    blind = {"CLICKLOOM_MODEL__EXCLUDE": '["query_*"]'}
    clickloom(project.folder, "train", environment=blind)
    rows.write_csv(file)
    ingest(project, [file])
    return project


@pytest.fixture
def project(made, tmp_path):
    return Project.open(shutil.copytree(made.folder, tmp_path / "my-project"))


@pytest.fixture
def inside(project, read, monkeypatch):
    monkeypatch.chdir(project.folder)
    return project


def test_readme(read, shown):
    reader = read("README.md")
    shown.select(*FIELDS, "clicked").write_csv("march.csv")
    reader.to_the_end()
    assert "<svg" in Path("report.html").read_text()


def test_from_csv(read, shown):
    reader = read("from-csv.md")
    first = pl.read_csv(block("from-csv.md", "csv").encode())
    time = pl.col("timestamp").dt.strftime("%F %T")
    rest = shown.select(time, "user_id", "query", "ad_id", "title", "position", "clicked")
    rest.columns = first.columns
    pl.concat([first, rest.cast(first.schema)]).write_csv("march.csv")
    reader.through("check")
    suggested = reader.printed["clickloom -C shop check march.csv"].split("clickloom.toml:")[1]
    assert set(suggested.split("\n")) <= set(block("from-csv.md", "toml").split("\n"))
    reader.to_the_end()
    rows = pl.read_parquet("rows.parquet")
    assert (len(rows), rows["clicked"].sum()) == (len(shown) + 2, shown["clicked"].sum() + 1)
    assert rows["click_probability"].is_between(0, 1, closed="none").all()
    assert rows["user_coec"].is_not_null().any() and "<svg" in Path("report.html").read_text()


def test_python(read, shown):
    reader = read("python.md")
    theirs = {"timestamp": "Time", "ad_id": "SKU", "position": "Rank"}
    reader.names["frame"] = shown.select(*FIELDS, "clicked").rename(theirs).to_pandas()
    reader.to_the_end()
    assert reader.names["result"].published and len(reader.names["table"]) == len(shown)
    assert reader.names["past"]["query_impressions"].to_list()[0] > 0
    assert len(reader.names["scores"].order) == 2 and "<svg" in Path("report.html").read_text()


def test_from_kafka(read, shown, broker, redis_address):
    topics = broker.create_topic(3), broker.create_topic(2)
    ours = {"kafka-1:9092": broker.bootstrap_servers, "localhost:6379": redis_address}
    reader = read("from-kafka.md", ours | {"ad-views": topics[0], "ad-clicks": topics[1]})
    item = pl.struct(sku="ad_id", name="title")
    views = shown.select("query", "user_id", id="impression_id", at="timestamp", slot="position")
    views = lines_of(views.hstack(shown.select(item=item)))
    clicks = lines_of(clicks_of(shown).select(id="impression_id", at="timestamp"))
    for name, topic, lines in (("impressions", topics[0], views), ("clicks", topics[1], clicks)):
        Path(f"{name}.jsonl").write_text("\n".join(lines))
        produce_lines(broker, [(topic, line) for line in lines])

    # The team's repo, applied and materialized before clickloom comes.
    (repo := Path("feature_repo")).mkdir()
    (repo / "budgets.py").write_text(OWN_VIEW)
    at = datetime(2026, 3, 1, tzinfo=UTC)
    pl.DataFrame({"ad_id": ["a1"], "budget": [50], "at": [at]}).write_parquet(
        repo / "budgets.parquet"
    )
    online = {"type": "redis", "connection_string": redis_address}
    config = {"project": "ads", "registry": "data/registry.db", "online_store": online}
    (repo / "feature_store.yaml").write_text(json.dumps(config))
    for arguments in (["apply"], ["materialize", "2026-01-01", "2026-04-01"]):
        assert run(["feast", *arguments], repo).returncode == 0

    reader.through("train --every")
    wait_until(Registry(Path("clicks/state/models")).live_version)
    reader.to_the_end()
    features = reader.names["features"]
    assert features["budget"] == [50] and features["query_ad_coec"][0] > 0
    assert 0 < features["click_probability"][0] < 1
    examples = block("from-kafka.md", "json").replace('"i1"', '"new"').splitlines()
    clicks = Project.open(Path("clicks")).manifest().event_counts.clicks
    produce_lines(broker, zip(topics, examples, strict=True))
    wait_until(lambda: Project.open(Path("clicks")).manifest().event_counts.clicks == clicks + 1)
    assert impressions_in("clicks") == len(shown) + 1


def test_cluster(read, shown, made, broker, tmp_path, monkeypatch):
    hosts = [tmp_path / name for name in ("roles", "a", "b")]
    ours = {BUCKET: (tmp_path / "bucket").as_uri(), "scp host-a:": f"cp {hosts[1]}/"}
    reader = read("cluster.md", ours | {"--processes 4": "--processes 1"})

    # Three hosts would each have a folder. Here the two replicas take turns in one.
    monkeypatch.chdir((project := init_project(hosts[0])).folder)
    send = on_kafka(project, broker)
    reader.through("worker --cluster")
    send(shown.head(100))
    wait_until(lambda: impressions_in(".") == 100)
    reader.stop_services()
    reader.through("--role store")
    send(shown.head(200))
    wait_until(lambda: impressions_in(".") == 200)
    reader.stop_services()

    send = on_kafka(Project.open(shutil.copytree(made.folder, hosts[1] / "ads")), broker)
    later = shown.with_columns(pl.col("impression_id") + "-later")
    monkeypatch.chdir(hosts[1])
    send(later.head(100))
    clickloom("ads", "worker", "--until-caught-up")
    reader.through("worker --cluster")
    send(later.head(200))
    wait_until(lambda: impressions_in("ads") == len(shown) + 200)
    hosts[2].mkdir()
    monkeypatch.chdir(hosts[2])
    reader.through("worker --cluster")
    send(later.head(300))
    replicas = [Project.open(host / "ads") for host in hosts[1:]]
    wait_until(lambda: {impressions_in(each.folder) for each in replicas} == {len(shown) + 300})
    assert logged_impressions(replicas[0])["id"].equals(logged_impressions(replicas[1])["id"])
    served = FeatureStore("ads").get_online_features(["prediction:model_version"], KEYS)
    assert served.to_dict()["model_version"] == [1]
    reader.to_the_end()
    assert impressions_in("alone") == len(shown) + 100


def test_feast(read, project, redis_address):
    reader = read("feast.md", {"localhost:6379": redis_address})
    reader.to_the_end()
    assert reader.names["history"]["query_impressions"][0] > 0
    stores = reader.names["store"], FeatureStore("redis_repo")
    live, copy = (s.get_online_features(["query_ad_stats:query_ad_coec"], KEYS) for s in stores)
    assert copy.to_dict()["query_ad_coec"][0] == pytest.approx(
        live.to_dict()["query_ad_coec"][0], rel=0.05
    )


def test_kafka(read, project, shown, broker):
    reader = read("kafka.md", {"kafka-1:9092": broker.bootstrap_servers})
    send = on_kafka(project, broker)
    reader.to_the_end()
    send(shown.head(10).with_columns(pl.col("impression_id") + "-later"))
    wait_until(lambda: impressions_in(project.folder) == len(shown) + 10)
    wait_until(lambda: len(read_health(project).runs) == 2)


def test_serving(read, inside):
    port = free_port()
    ours = {"clickloom serve": f"clickloom serve --port {port}", "localhost:8000": f"{HOST}:{port}"}
    reader = read("serving.md", ours)
    reader.to_the_end()
    reply = json.loads(list(reader.printed.values())[-1])
    example = json.loads(block("serving.md", "json"))
    assert reply.keys() == example.keys() and reply["ads"][1].keys() == example["ads"][1].keys()


def test_events(read, shown):
    reader = read("events.md")
    project = init_project(Path())
    shown.select(*FIELDS, "clicked").write_csv("march.csv")
    shown.select(FIELDS).write_parquet("impressions.parquet")
    clicks_of(shown).write_csv("clicks.csv")
    reader.to_the_end()
    assert reader.names["result"].join_rate > 0.9 and impressions_in(".") == len(shown)
    Path("examples.jsonl").write_text(block("events.md", "json"))
    added = ingest(init_project(project.folder / "examples"), ["examples.jsonl"]).added
    assert (added.impressions, added.clicks, added.rejected) == (3, 2, 0)


def test_training(read, inside):
    reader = read("training.md", {"rollback [VERSION]": "rollback", "[VERSION]": "1"})
    reader.through("--cron")
    reader.stop_services()
    reader.to_the_end()
    registry = Registry(inside.models)
    assert (registry.versions(), registry.live_version()) == ([1, 2], 1)


def test_state(read, inside, tmp_path):
    ours = {BUCKET: (tmp_path / "bucket").as_uri(), "/mnt/backups": tmp_path / "backups"}
    read("state.md", ours).to_the_end()
    assert "u1" in logged_impressions(Project.open(Path("new-project")))["user_id"]
    assert "u1" not in logged_impressions(inside)["user_id"]


def test_embeddings(read, shown):
    reader = read("embeddings.md")
    ads = shown.select("query", "title", "description", "position")
    clicked = shown["clicked"].to_numpy()
    reader.names |= {"ads": ads[:4000], "clicked": clicked[:4000]}
    reader.names |= {"newer_ads": ads[4000:], "newer_clicked": clicked[4000:]}
    Path("corpus.txt").write_text("\n".join(shown["title"][:500]))
    reader.to_the_end()
    assert "\nwatch " in Path("words.vec").read_text()


def test_simulator(read):
    read("simulator.md", {"1_000_000": "1_000"}).to_the_end()
    assert pl.read_ndjson("events.jsonl.gz")["true_probability"].count() == 1000


def has_its_own_test(page):
    return f"test_{Path(page).stem.lower().replace('-', '_')}" in globals()


@pytest.mark.parametrize("page", [p for p in PAGES if any(steps(p)) and not has_its_own_test(p)])
def test_other_page_runs_in_a_trained_project(read, inside, page):
    Path("my-project").symlink_to(".")
    read(page).to_the_end()
