import multiprocessing
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from clickloom_featurestore.embedding import matrix
from clickloom_featurestore.embedding.matrix import MatrixHelper, MatrixReader, MatrixWriter
from clickloom_featurestore.embedding.snapshots import KEPT
from clickloom_featurestore.storage.checksums import TRAILER_BYTES, append_trailer
from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import PAPER, EmbeddingOptions
from clickloom_models.errors import ClickloomError
from tests.models.embedding.topics import batch, texts, topic_log
from tests.snapshots import snapshot_times_us

OPTIONS = EmbeddingOptions(dimension=24)
ROWS = 1000
LOG, HELD_OUT = topic_log(ROWS), topic_log(300, seed=1)
PROBE = batch(HELD_OUT)[0]


def train(writer, batches=1):
    for _ in range(batches):
        writer.train(*batch(LOG, start_us=writer.cursor + 1))
        writer.cursor += ROWS


def undisturbed(batches, options=OPTIONS):
    model = Embedding(options)
    for _ in range(batches):
        model.train(*batch(LOG))
    return model.similarities(PROBE)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def start():
    started = []

    def start(function, *arguments):
        started.append(
            multiprocessing.get_context("spawn").Process(target=function, args=arguments)
        )
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def write_forever(folder):
    matrix.SNAPSHOT_INTERVAL_S = 0.01
    train(MatrixWriter(folder, OPTIONS), 10**9)


def help_forever(folder):
    helper = MatrixHelper(folder, OPTIONS)
    for number in count():
        helper.model().learn(*batch(LOG, start_us=number * ROWS + 1))


@pytest.mark.parametrize("options", [OPTIONS, EmbeddingOptions(**PAPER)])
def test_one_reader_follows_writers_as_they_come_and_go(tmp_path, options):
    reader = MatrixReader(tmp_path / "matrix")
    assert np.isnan(reader.similarities(PROBE)).all() and reader.neighbors("q0x0", 3) == []
    for run in (1, 2, 3):
        with closing(MatrixWriter(tmp_path / "matrix", options)) as writer:
            assert writer.cursor == writer.trained_until_us == (run - 1) * ROWS
            train(writer)
            np.testing.assert_array_equal(reader.similarities(PROBE), undisturbed(run, options))
        np.testing.assert_array_equal(reader.similarities(PROBE), undisturbed(run, options))
    assert reader.neighbors("q0x0", 3)[0][0] == "q0x0"


def test_a_reader_follows_a_folder_that_is_deleted_and_trained_afresh(tmp_path):
    reader = MatrixReader(tmp_path / "matrix")
    for batches in (1, 30):
        with closing(MatrixWriter(tmp_path / "matrix", OPTIONS)) as writer:
            train(writer, batches)
        assert reader.trained_until_us == batches * ROWS
        shutil.rmtree(tmp_path / "matrix")


def test_a_killed_writer_resumes_from_a_state_that_matches_its_cursor(tmp_path, start):
    reader, cursor = MatrixReader(tmp_path), 0
    for _ in range(2):
        process = start(write_forever, tmp_path)
        wait_until(lambda since=cursor: max(snapshot_times_us(tmp_path), default=0) > since)
        assert np.isfinite(reader.similarities(PROBE)).all()
        process.kill()
        process.join()
        with closing(MatrixWriter(tmp_path, OPTIONS)) as writer:
            assert writer.cursor == writer.trained_until_us > cursor
            cursor = writer.cursor
            np.testing.assert_array_equal(reader.similarities(PROBE), undisturbed(cursor // ROWS))


def test_a_live_file_garbled_by_a_power_cut_is_ignored(tmp_path):
    with closing(MatrixWriter(tmp_path / "before", EmbeddingOptions(capacity=64))) as writer:
        train(writer)
        writer.snapshot()
        train(writer)
        after = shutil.copytree(tmp_path / "before", tmp_path / "after")
    with (after / "live.matrix").open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 20_000)
    expected = undisturbed(1, EmbeddingOptions())
    np.testing.assert_array_equal(MatrixReader(after).similarities(PROBE), expected)
    with closing(MatrixWriter(after, EmbeddingOptions(capacity=64))) as writer:
        assert writer.cursor == ROWS
        np.testing.assert_array_equal(writer.similarities(PROBE), expected)


def test_other_processes_train_the_matrix_and_outlive_one_that_is_killed(tmp_path, start):
    with closing(MatrixWriter(tmp_path, OPTIONS)) as writer:
        writer.model.observe(PROBE.query, PROBE.title, PROBE.description)
        victim, _ = start(help_forever, tmp_path), start(help_forever, tmp_path)
        wait_until(lambda: writer.trained_until_us > 200 * ROWS)
        victim.kill()
        victim.join()
        killed_at = writer.trained_until_us
        wait_until(lambda: writer.trained_until_us > killed_at)
        assert roc_auc_score(HELD_OUT["relevant"], writer.similarities(PROBE)[5]) > 0.9


def test_helping_needs_a_running_writer(tmp_path):
    with pytest.raises(ClickloomError, match="No writer"):
        MatrixHelper(tmp_path, OPTIONS).model()


def test_threads_read_whole_values_while_rows_change_hands(tmp_path):
    reader, options = MatrixReader(tmp_path), EmbeddingOptions(capacity=16, min_count=1)
    with closing(MatrixWriter(tmp_path, options)) as writer, ThreadPoolExecutor(2) as pool:
        reads = []
        for row in range(300):
            writer.train(*batch(LOG[row : row + 1]))
            reads.append(pool.submit(reader.similarities, PROBE))
        values = np.array([read.result() for read in reads])
    assert np.nanmax(abs(values)) <= 2 and 0 < np.isnan(values).mean() < 1


def test_word_counts_survive_a_restart(tmp_path):
    for run in range(1, OPTIONS.min_count + 1):
        with closing(MatrixWriter(tmp_path, OPTIONS)) as writer:
            writer.train(texts(("rare", "", "")), np.array([False]), np.array([1]), np.array([run]))
            assert len(writer.model) == (run == OPTIONS.min_count)


def test_snapshots_are_bounded_spread_over_time_and_found_by_it(tmp_path):
    with closing(MatrixWriter(tmp_path, OPTIONS)) as writer:
        for _ in range(40):
            train(writer)
            writer.snapshot()
    reader = MatrixReader(tmp_path)
    times = snapshot_times_us(tmp_path)
    assert (len(times), times[0], times[-1]) == (KEPT, ROWS, 40 * ROWS)
    assert np.diff(times).max() <= 10 * ROWS
    assert reader.before(ROWS) is None
    assert reader.before(times[3]).trained_until_us == times[2]
    expected = undisturbed(times[3] // ROWS)
    np.testing.assert_array_equal(reader.before(times[3] + 1).similarities(PROBE), expected)


def test_a_small_log_takes_little_disk(tmp_path):
    with closing(MatrixWriter(tmp_path, EmbeddingOptions())) as writer:
        train(writer)
        assert sum(path.stat().st_blocks * 512 for path in tmp_path.iterdir()) < 4 << 20
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 64 << 10


def test_pretrained_vectors_are_read_once_and_kept(tmp_path):
    (tmp_path / "v.txt").write_text("watch 1 0 0 0\nclock 1 1 0 0\n")
    options = EmbeddingOptions(method="pretrained", dimension=4, vectors=str(tmp_path / "v.txt"))
    MatrixWriter(tmp_path / "matrix", options).close()
    (tmp_path / "v.txt").unlink()
    MatrixWriter(tmp_path / "matrix", options).close()
    values = MatrixReader(tmp_path / "matrix").similarities(texts(("watch", "clock", "")))
    assert values[0, 0] == pytest.approx(0.5**0.5)


def test_a_second_writer_is_refused(tmp_path):
    with closing(MatrixWriter(tmp_path, OPTIONS)), pytest.raises(ClickloomError, match="Another"):
        MatrixWriter(tmp_path, OPTIONS)


def test_other_settings_or_a_cut_snapshot_are_refused_with_the_remedy(tmp_path):
    with closing(MatrixWriter(tmp_path, OPTIONS)) as writer:
        train(writer)
        path = writer.snapshot()
    with pytest.raises(ClickloomError, match="dimension = 24, not 100"):
        MatrixWriter(tmp_path, EmbeddingOptions())
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ClickloomError, match="clickloom rebuild"):
        MatrixWriter(tmp_path, OPTIONS)


def test_a_snapshot_of_a_newer_format_asks_for_an_upgrade_and_not_for_its_deletion(tmp_path):
    with closing(MatrixWriter(tmp_path, OPTIONS)) as writer:
        train(writer)
        path = writer.snapshot()
    path.write_bytes(path.read_bytes().replace(b'"format":1', b'"format":2', 1)[:-TRAILER_BYTES])
    append_trailer(path)
    with pytest.raises(ClickloomError, match=r"has format 2.*Upgrade clickloom"):
        MatrixWriter(tmp_path, OPTIONS)
