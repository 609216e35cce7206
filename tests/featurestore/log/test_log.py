import polars as pl
import pytest

from clickloom_featurestore.log.manifest import MANIFEST, EventCounts, read_manifest
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import CLICK_SCHEMA, CLICKS
from clickloom_featurestore.log.writer import LogWriter
from clickloom_models.errors import ClickloomError


def append(writer, numbers):
    for number in numbers:
        rows = pl.DataFrame([[number]] * 3, CLICK_SCHEMA, orient="col")
        writer.commit({CLICKS: rows}, EventCounts(clicks=1), number, {"last": number})


def test_small_files_are_merged_and_rows_keep_their_order(tmp_path):
    with LogWriter(tmp_path, {}) as writer:
        append(writer, range(100))
    with open_log(tmp_path) as log:
        assert log.scan(CLICKS).collect()["id"].to_list() == list(range(100))
        assert log.between(CLICKS, 15, 18).collect()["seq"].to_list() == [15, 16, 17]
        assert (log.manifest.event_counts.clicks, log.manifest.sources) == (100, {"last": 99})
    assert len(list(tmp_path.glob("*.parquet"))) < 50


def test_reader_keeps_its_commit_while_files_are_merged_away(tmp_path):
    with LogWriter(tmp_path, {}) as writer:
        append(writer, range(10))
        with open_log(tmp_path) as log:
            append(writer, range(10, 100))
            assert log.scan(CLICKS).collect()["id"].to_list() == list(range(10))


def test_file_that_no_commit_lists_is_unseen_and_then_removed(tmp_path):
    with LogWriter(tmp_path, {}) as writer:
        append(writer, [0])
    (tmp_path / "clicks-torn.parquet").write_bytes(b"PAR1")
    with LogWriter(tmp_path, {}) as writer:
        assert len(writer.log.scan(CLICKS).collect()) == 1
    assert not (tmp_path / "clicks-torn.parquet").exists()


@pytest.mark.parametrize(
    ("manifest", "message"), [('{"format": 99}', "Upgrade"), ("{", "damaged"), (None, "missing")]
)
def test_state_that_cannot_be_understood_is_refused_untouched(tmp_path, manifest, message):
    with LogWriter(tmp_path, {}) as writer:
        append(writer, [0])
    (tmp_path / MANIFEST).write_text(manifest) if manifest else (tmp_path / MANIFEST).unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for attempt in (read_manifest, lambda folder: LogWriter(folder, {})):
        with pytest.raises(ClickloomError, match=message):
            attempt(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
