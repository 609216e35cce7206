"""Writing keys in rising order as a file that RocksDB can ingest.

rocksdict holds the interpreter's lock while it writes, which would slow every other thread. So a
large flush beside them is left to a child process, which runs this module. Keep its imports light.
"""

import io
import marshal
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from rocksdict import SstFileWriter

from clickloom_featurestore.concurrency.background import give_way
from clickloom_featurestore.storage.rocks import rocks_options
from clickloom_models.errors import ClickloomError

# The sizes of some values, as uint16; and their 8-byte keys, each followed by its value.
Chunk = tuple[bytes, bytes]
Write = Callable[[Path, Iterable[Chunk]], None]
_STOP_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}


def open_file(path: Path) -> SstFileWriter:
    file = SstFileWriter(rocks_options())
    file.open(str(path))
    return file


def write_here(path: Path, chunks: Iterable[Chunk]) -> None:
    file = open_file(path)
    for sizes, pairs in chunks:
        read = io.BytesIO(pairs).read
        for size in memoryview(sizes).cast("H").tolist():
            key = read(8)
            file[key] = read(size)
    file.finish()


def write_aside(path: Path, chunks: Iterable[Chunk], gives_way: bool) -> None:
    # The child inherits this mask. A stop that is sent to all our processes must let it finish.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, path, str(gives_way)],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert child.stdin is not None
    try:
        with suppress(BrokenPipeError):  # it has failed, and says why below
            for chunk in chain(chunks, [None]):
                child.stdin.write(marshal.dumps(chunk))
    finally:
        _, errors = child.communicate()
    if child.returncode:
        causes = errors.decode(errors="replace").splitlines() or [f"exit {child.returncode}"]
        raise ClickloomError(f"Cannot write {path}: {causes[-1]}")


if __name__ == "__main__":
    if sys.argv[2] == "True":
        give_way()
    write_here(Path(sys.argv[1]), iter(partial(marshal.load, sys.stdin.buffer), None))
