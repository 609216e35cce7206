import os
import signal
from pathlib import Path

import numpy as np
import pytest

from clickloom_featurestore.storage.rocks import open_writer
from clickloom_featurestore.storage.sorted_file import write_aside, write_here
from clickloom_models.errors import ClickloomError

PAIRS = {key.to_bytes(8, "big"): bytes([key]) * (24 * key) for key in range(1, 200)}


def chunks(pairs=PAIRS):
    items = list(pairs.items())
    for first in range(0, len(items), 50):
        some = items[first : first + 50]
        sizes = np.array([len(value) for _, value in some], np.uint16)
        yield sizes.tobytes(), b"".join(key + value for key, value in some)


def stored(path):
    database = open_writer(path.with_name("database"))
    database.ingest_external_file([str(path)])
    return dict(database.items())


def writer_of(path):
    children = Path("/proc/thread-self/children").read_text().split()
    return next(
        int(pid) for pid in children if str(path) in Path(f"/proc/{pid}/cmdline").read_text()
    )


def test_file_written_here_holds_the_pairs(tmp_path):
    write_here(tmp_path / "file.sst", chunks())
    assert stored(tmp_path / "file.sst") == PAIRS


def signalling(path, *numbers):
    yield from chunks()  # more than a pipe holds, so the child is running by now
    for number in numbers:
        os.kill(writer_of(path), number)


def test_child_finishes_its_file_when_every_process_is_told_to_stop(tmp_path):
    path = tmp_path / "file.sst"
    write_aside(path, signalling(path, signal.SIGINT, signal.SIGTERM, signal.SIGHUP), True)
    assert stored(path) == PAIRS
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_killed_child_is_a_failure(tmp_path):
    path = tmp_path / "file.sst"
    with pytest.raises(ClickloomError, match="exit -9"):
        write_aside(path, signalling(path, signal.SIGKILL), True)


def test_child_that_cannot_write_says_why(tmp_path):
    with pytest.raises(ClickloomError, match="No such file or directory"):
        write_aside(tmp_path / "absent" / "file.sst", chunks(), True)
