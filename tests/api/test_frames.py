"""A frame is read as the same rows in a Parquet file are."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from clickloom import ClickloomError
from clickloom.frames import to_inputs
from clickloom_workers.reading.check import check

KINDS = {
    "polars": lambda rows: rows,
    "lazy": pl.DataFrame.lazy,
    "pandas": pl.DataFrame.to_pandas,
    "pandas indexed by time": lambda rows: rows.to_pandas().set_index("timestamp"),
    "pandas with stray index": lambda rows: rows.to_pandas().set_axis(range(len(rows), 0, -1)),
    "arrow": pl.DataFrame.to_arrow,
    "arrow stream": lambda rows: rows.to_arrow().to_reader(),
}


@pytest.fixture
def rows(frame):
    """With no ids, a column to map, and a bad third row."""
    position = pl.when(pl.int_range(pl.len()) == 2).then(-4).otherwise("position")
    return frame.select("timestamp", "query", "user_id", "clicked", position=position, sku="ad_id")


@pytest.mark.parametrize("kind", KINDS)
def test_frame_gives_what_its_parquet_file_gives_and_counts_once(new, rows, tmp_path, kind):
    from_frame, from_file = (new({"input.fields.ad_id": "sku"}) for _ in range(2))
    rows.write_parquet(file := tmp_path / "rows.parquet")
    added = from_frame.ingest(KINDS[kind](rows)).added
    assert added == from_file.ingest(file).added and (added.impressions, added.rejected) == (299, 1)
    assert_frame_equal(from_frame.export(), from_file.export())
    letter = from_frame.dead_letters().row(0, named=True)
    assert letter["place"] == "frame row 3" and '"position":-4' in letter["record"]
    assert from_frame.ingest(rows, [file]).skipped_files == ["frame 1", str(file)]
    assert from_frame.status()["impressions"] == 299


def test_frame_that_has_grown_adds_only_its_new_rows(new, frame):
    project, rows = new(), frame.drop("impression_id", "request_id").to_pandas()
    project.ingest(rows.head(200))
    assert project.ingest(rows).added.impressions == 100


def test_clicks_may_come_in_a_frame_of_their_own(new, frame):
    shown, clicked = frame.drop("clicked"), frame.filter("clicked")
    clicks = clicked.select("impression_id", pl.col("timestamp").dt.offset_by("5s"))
    assert new().ingest(shown, {"clicks": clicks}).added.clicks == len(clicked) > 0
    like_impressions = clicks.hstack(clicked.select("position", "query"))
    assert new().ingest(shown, {"clicks": like_impressions}).added.clicks == len(clicked)


def test_pandas_column_of_mixed_types_loses_only_its_bad_row(new, frame):
    rows, project = frame.to_pandas().astype({"position": object}), new()
    rows.loc[6, "position"] = "top"
    assert project.ingest(rows).added.impressions == 299
    assert project.dead_letters()["place"].to_list() == ["frame row 7"]


@pytest.mark.parametrize("empty", [pl.DataFrame(), pd.DataFrame({"ad_id": []}), pa.table({})])
def test_empty_frame_adds_nothing(new, empty):
    project = new()
    assert project.ingest(empty).added.impressions == 0 and project.dead_letters().shape == (0, 4)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([], ClickloomError, "nothing to read"),
        (7, TypeError, "not int"),
        ({"ad_id": ["a1"]}, TypeError, "not list"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), ClickloomError, "two columns named a"),
        (pd.DataFrame({"ads": [{"a": 1}, [2]]}), ClickloomError, "frame: ads cannot be read"),
        (pl.DataFrame({"ad_id": [object()]}), ClickloomError, "ad_id holds Python objects"),
        (pl.DataFrame({"when": [1], "what": ["a"]}), ClickloomError, "frame row 1.*timestamp"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(new, source, error, message):
    with pytest.raises(error, match=message):
        new().ingest(source)


def test_check_prints_as_the_command_does_and_changes_nothing(new, rows):
    project = new()
    found = project.check(rows)
    assert found.suggested_settings == {"input.fields.ad_id": "sku"}
    assert repr(found).startswith("frame: 300 records\n") and 'ad_id = "sku"' in repr(found)
    assert not (project.folder / "state").exists()


def test_wide_integers_sparse_columns_and_intervals_are_read():
    row = {"timestamp": [1772359200], "position": [1], "ad_id": [7], "clicked": [1]}
    odd = pd.DataFrame(row).astype({"clicked": "Sparse[int]"}).assign(band=pd.cut([5], [0, 9]))
    for frame in (odd, pl.DataFrame(row).cast({"ad_id": pl.Int128})):
        assert check(to_inputs([frame])).clicks == 1
