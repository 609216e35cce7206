"""The embedding matrix that processes share.

The folder holds snapshots and, while a writer runs, the live matrix that it trains. The live file
is disposable: a writer always starts from the newest snapshot, whose vectors, vocabulary, cursor
and time belong together. So a kill or a power cut costs the training since then, and nothing else.
"""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from clickloom_featurestore.embedding import matrix_file, snapshots
from clickloom_featurestore.embedding.matrix_file import MatrixFile, check_fingerprint
from clickloom_featurestore.embedding.snapshot_index import list_snapshots, update_index
from clickloom_featurestore.storage.damage import DamageError
from clickloom_featurestore.storage.locks import try_lock
from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import TOKENIZER_VERSION, EmbeddingOptions
from clickloom_models.embedding.state import PER_WORD, State, layout
from clickloom_models.embedding.word_vectors import WordVectors
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_models.text.tokens import AdTexts

SNAPSHOT_INTERVAL_S = 60.0
_ROWS_PER_WRITE = 1 << 14
_LIVE = "live.matrix"
_GENERATION = "writer.lock"


def _state(mapped: MatrixFile) -> State:
    return State(*(mapped.arrays[name] for name in State._fields))


def _map_live(folder: Path, writable: bool) -> MatrixFile | None:
    """The live matrix, if its writer is running. One left by a power cut may hold anything."""
    path = folder / _LIVE
    with suppress(FileNotFoundError), path.open("r+b") if writable else path.open("rb") as file:
        if not try_lock(file, fcntl.LOCK_SH):
            return matrix_file.map_file(file)
    return None


def _generation(path: Path | str) -> tuple[int, ...]:
    """Changes when a writer starts or stops, since each adds a byte to this file."""
    try:
        status = os.stat(path)  # noqa: PTH116 (every lookup comes here)
    except FileNotFoundError:
        return ()
    return status.st_size, status.st_mtime_ns  # the time tells a rebuilt folder from the old one


class MatrixWriter:
    """Owns the vocabulary and the snapshots, and trains. One to a folder.

    `similarities` may be called from another thread while `train` runs.
    """

    def __init__(self, folder: Path, options: EmbeddingOptions) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._lock = (folder / _GENERATION).open("ab", buffering=0)
        try:
            if not try_lock(self._lock, fcntl.LOCK_EX):
                raise ClickloomError(f"Another process is training {folder}. Stop it first.")
            self._start(options)
        except BaseException:
            self._lock.close()
            raise

    def _start(self, options: EmbeddingOptions) -> None:
        update_index(self._folder)
        listed = list_snapshots(self._folder)
        saved = snapshots.read(listed[-1]) if listed else None
        if saved:
            check_fingerprint(saved.fingerprint, options.fingerprint(), self._folder)
        draft = self._folder / ".live.draft"
        draft.unlink(missing_ok=True)
        self._file = draft.open("w+b")
        fcntl.flock(self._file, fcntl.LOCK_EX)  # tells readers that the writer is alive
        matrix_file.create(self._file, options.fingerprint(), layout(options))
        self._mapped = matrix_file.map_file(self._file)
        for name in ("header", "shared", "buckets"):
            self._allocate(name, 0, len(self._mapped.arrays[name]))
        self.reserved = self._cursor = 0
        self.model = Embedding(options, _state(self._mapped), self.reserve)
        if saved:
            self.reserve(len(saved.arrays["words"]))
            self._cursor = snapshots.restore(saved, self.model)
        else:
            self.model.start()
        draft.replace(self._folder / _LIVE)
        self._lock.write(b"+")
        self._saved_at, self._unsaved = time.monotonic(), not saved and len(self.model) > 0

    def rewind(self, time_us: int) -> None:
        """Discard the training after this moment, by restoring an earlier snapshot."""
        later = [each for each in list_snapshots(self._folder) if each.trained_until_us > time_us]
        update_index(self._folder, dropped=later)
        with self._file:
            self._start(self.model.options)

    def _allocate(self, name: str, first: int, last: int) -> None:
        """Write the zeros out: a full disk is an error here, but SIGBUS through the mapping."""
        size = self._mapped.arrays[name][:1].nbytes
        self._file.seek(self._mapped.offsets[name] + first * size)
        for row in range(first, last, _ROWS_PER_WRITE):
            self._file.write(bytes(min(last - row, _ROWS_PER_WRITE) * size))
        self._file.flush()

    def reserve(self, rows: int) -> None:
        """Call it before more rows are used."""
        if rows > self.reserved:
            for name in ("links", *PER_WORD):
                self._allocate(name, self.reserved, rows)
            self.reserved = rows

    @property
    def trained_until_us(self) -> int:
        """The newest time trained on; 0 if none."""
        return self.model.trained_until_us

    @property
    def cursor(self) -> int:
        """How many log rows have been trained on. Set it after `train`.

        Setting it takes a snapshot if the last is more than `SNAPSHOT_INTERVAL_S` old.
        """
        return self._cursor

    @cursor.setter
    def cursor(self, rows: int) -> None:
        self._unsaved |= rows != self._cursor
        self._cursor = rows
        if self._unsaved and time.monotonic() - self._saved_at >= SNAPSHOT_INTERVAL_S:
            self.snapshot()

    def train(self, texts: AdTexts, clicked: Array, positions: Array, times_us: Array) -> None:
        self._unsaved = True
        self.model.train(texts, clicked, positions, times_us)

    def similarities(self, texts: AdTexts) -> Array:
        return self.model.similarities(texts)

    def snapshot(self) -> Path:
        """Save everything durably. Call it between batches, from the thread that trains."""
        if not self.model.state.words[: len(self.model)].all():  # it changes too often to checksum
            raise DamageError(self._folder / _LIVE, "words are blank", "Start the writer again.")
        path = snapshots.save(self._folder, self.model, self._cursor)
        self._saved_at, self._unsaved = time.monotonic(), False
        return path

    def close(self) -> None:
        """Take a snapshot if there is anything new, and remove the live matrix."""
        if self._lock.closed:
            return
        with self._lock, self._file:
            if self._unsaved:
                self.snapshot()
            (self._folder / _LIVE).unlink()
            self._lock.write(b"-")


class MatrixHelper:
    """Trains the running writer's matrix from another process. It adds no words."""

    def __init__(self, folder: Path, options: EmbeddingOptions) -> None:
        self._folder, self._options = folder, options
        self._opened: tuple[tuple[int, ...], Embedding] | None = None

    def model(self) -> Embedding:
        generation = _generation(self._folder / _GENERATION)
        if self._opened is None or self._opened[0] != generation:
            live = _map_live(self._folder, writable=True)
            if live is None:
                raise ClickloomError(f"No writer is running on {self._folder}. Start one first.")
            check_fingerprint(live.fingerprint, self._options.fingerprint(), self._folder)
            self._opened = generation, Embedding(self._options, _state(live))
        return self._opened[1]


class MatrixReader:
    """The matrix as it is now: the live one, else the newest snapshot, else one with no words.

    Safe to use from several threads.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._generation_path = str(folder / _GENERATION)
        self._opened: tuple[tuple[int, ...], WordVectors] | None = None

    def current(self) -> WordVectors:
        generation, opened = _generation(self._generation_path), self._opened
        if opened is None or generation not in (opened[0], ()):  # () while the folder is away
            if live := _map_live(self._folder, writable=False):
                check_fingerprint(live.fingerprint, {"tokenizer": TOKENIZER_VERSION}, self._folder)
                vectors: WordVectors | None = WordVectors(_state(live))
            else:
                vectors = self.before(1 << 63)
            if vectors is None:
                vectors = WordVectors(State.in_memory(EmbeddingOptions(capacity=16)))
            self._opened = opened = generation, vectors
        return opened[1]

    @property
    def trained_until_us(self) -> int:
        return self.current().trained_until_us

    def similarities(self, texts: AdTexts) -> Array:
        return self.current().similarities(texts)

    def neighbors(self, text: str, count: int = 20) -> list[tuple[str, float]]:
        return self.current().neighbors(text, count)

    def before(self, time_us: int) -> WordVectors | None:
        """The newest snapshot trained only on impressions strictly before the time, if any."""
        for snapshot in reversed(list_snapshots(self._folder)):
            if snapshot.trained_until_us < time_us:
                with suppress(FileNotFoundError):  # the writer has just deleted it
                    return snapshots.vectors(snapshot)
        return None
