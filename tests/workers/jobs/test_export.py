import csv
import gzip
import shutil

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from clickloom_featurestore.features import history
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.registry import Registry
from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.export import export
from clickloom_workers.jobs.ingest import ingest
from tests.conftest import clickloom, write_lines
from tests.trained import impression, shown, trained  # noqa: F401


@pytest.mark.parametrize("name", ["x.csv", "x.CSV.gz", "x.tsv", "x.jsonl", "x.ndjson.gz"])
def test_the_file_is_of_the_kind_that_its_name_says(trained, tmp_path, monkeypatch, name):  # noqa: F811
    monkeypatch.setattr(history, "_SLICE_ROWS", 5000)
    export(trained, tmp_path / "x.parquet", predict=True)
    expected = pl.read_parquet(tmp_path / "x.parquet")
    assert export(trained, tmp_path / name, predict=True) == len(expected)
    data = (tmp_path / name).read_bytes()
    data = gzip.decompress(data) if name.endswith(".gz") else data
    if "json" in name:
        found = pl.read_ndjson(data, schema=expected.schema)
    else:
        found = pl.read_csv(data, schema=expected.schema, separator="\t" if "tsv" in name else ",")
    assert_frame_equal(found, expected, check_exact=True)


@pytest.mark.parametrize("name", ["x.xlsx", "x.json", "x.parquet.gz", "x.gz", "x.csv.zst"])
def test_a_name_of_another_kind_is_refused(trained, tmp_path, name):  # noqa: F811
    with pytest.raises(ClickloomError, match=r"End the name in \.parquet"):
        export(trained, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_no_text_in_a_csv_is_a_formula(make_project, tmp_path):
    escaped = ["=1+1", "+1 555", "-red shoes", "@home", "'=1+1"]
    plain = ["-12", "'90s music", 'a, "b"\nc=d']
    project = make_project()
    events = [impression(n, ad_id="a", query=text) for n, text in enumerate(escaped + plain)]
    ingest(project, [write_lines(tmp_path / "events.jsonl", events)])
    clickloom(project.folder, "export", "-o", tmp_path / "x.csv")
    with (tmp_path / "x.csv").open(newline="") as file:
        assert [row["query"] for row in csv.DictReader(file)] == [f"'{t}" for t in escaped] + plain
    export(project, tmp_path / "x.jsonl")
    assert pl.read_ndjson(tmp_path / "x.jsonl")["query"].to_list() == escaped + plain


def test_rows_whose_clicks_the_model_may_have_seen_are_marked(trained, tmp_path):  # noqa: F811
    project = Project.open(shutil.copytree(trained.folder, tmp_path / "copy"))
    last_us = Registry(project.models).card(1).data.last_us
    end_us = last_us + project.settings.join.window.us
    events = [
        impression(n, ad_id="a", impression_id=f"new{n}", timestamp=end_us + n) for n in (0, 1)
    ]
    ingest(project, [write_lines(tmp_path / "later.jsonl", events)])
    done = clickloom(project.folder, "export", "--predict", "-o", tmp_path / "x.parquet")
    rows = pl.read_parquet(tmp_path / "x.parquet")
    assert rows["in_sample"].to_list() == (rows["timestamp"].dt.epoch("us") <= end_us).to_list()
    later = rows.filter(pl.col("impression_id").is_in(["new0", "new1"]))
    assert later["in_sample"].to_list() == [True, False] and rows["in_sample"][0]
    assert "in_sample" in done.stdout + done.stderr
