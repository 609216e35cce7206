"""Training one mapped matrix from the log, in any number of processes.

Each worker process reads, tokenizes, counts and trains on its own batches, without locks. Only the
matrix's owner gives a word its row, since a kill in the middle of that would break the vocabulary.
"""

import socket
from collections import deque
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from threading import Event

import msgspec
import numpy as np

from clickloom_featurestore.embedding.matrix import MatrixHelper, MatrixWriter
from clickloom_featurestore.labels import ClickOutage
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_models.embedding.model import Embedding
from clickloom_models.jit import Array
from clickloom_models.text.tokens import MAX_WORD_BYTES, PLACE, Words
from clickloom_workers.cluster.children import Children
from clickloom_workers.pipeline.embed import TRAINING_COLUMNS, train_on_rows

_LEAST_ROWS, _MOST_ROWS = 1 << 10, 1 << 16  # in one batch
_BATCHES_PER_PROCESS = 4  # in one call of `train`, which returns when all are done
_WAIT_S = 0.5
_CANDIDATES = "live.candidates"


class _Batch(msgspec.Struct):
    first: int
    stop: int
    unlabelled: tuple[ClickOutage, ...]

    def train(self, folder: Path, model: MatrixWriter | Embedding) -> None:
        with open_log(folder) as log:
            rows = log.numbered(IMPRESSIONS, self.first, self.stop).select(TRAINING_COLUMNS)
            train_on_rows(model, log, rows.collect(), self.unlabelled)


class _NewWords(msgspec.Struct):
    tokens: bytes
    letters: bytes
    starts: bytes


class _WorkerEmbedding(Embedding):
    """A worker's view of the matrix, which asks the owner to admit new words."""

    def __init__(self, project: Project, owner: Connection) -> None:
        options = project.settings.embedding
        super().__init__(options, MatrixHelper(project.matrix, options).model().state)
        self.candidates = _map_candidates(project)
        self._owner = owner

    def admit(self, column: Words, tokens: Array, starts: Array) -> None:
        new = column.tokens[tokens]
        spans = (new[:, PLACE, None] >> 8) + np.arange(MAX_WORD_BYTES)
        letters = column.letters.take(spans, mode="clip")
        new[:, PLACE] = (np.arange(len(new)) * MAX_WORD_BYTES << 8) + (new[:, PLACE] & 255)
        request = _NewWords(new.tobytes(), letters.tobytes(), starts.tobytes())
        self._owner.send_bytes(msgspec.msgpack.encode(request))
        self._owner.recv_bytes()


def _map_candidates(project: Project) -> Array:
    return np.asarray(np.memmap(project.matrix / _CANDIDATES, np.int64))


def _run_worker(stop: Event, project: Project, pipe_socket: socket.socket) -> None:
    """Sends the owner an empty message when it is free, and gets a batch in reply."""
    owner, theirs = Pipe()
    with suppress(EOFError, ConnectionError):  # the owner is leaving
        with theirs:
            socket.send_fds(pipe_socket, [b"+"], [theirs.fileno()])
        model = None
        while not stop.is_set():
            owner.send_bytes(b"")
            while not owner.poll(_WAIT_S):
                if stop.is_set():
                    return
            batch = msgspec.msgpack.decode(owner.recv_bytes(), type=_Batch)
            model = _WorkerEmbedding(project, owner) if model is None else model
            batch.train(project.log, model)
    stop.wait()


class Hogwild:
    """With `processes` 1, the caller trains. With more, it hands batches to that many workers."""

    def __init__(
        self,
        project: Project,
        matrix: MatrixWriter,
        processes: int,
        stop: Event,
        resources: ExitStack,
    ) -> None:
        self._log, self._matrix, self._processes, self._stop = project.log, matrix, processes, stop
        self._workers: dict[Connection, _Batch | None] = {}  # each with its current batch
        self._free: list[Connection] = []
        if processes > 1:
            path = project.matrix / _CANDIDATES
            path.unlink(missing_ok=True)  # the workers of a killed owner may still be counting
            path.write_bytes(matrix.model.candidates.data)
            resources.callback(path.unlink)
            matrix.model.candidates = _map_candidates(project)
            # Each worker, and each that replaces one, sends its own pipe through this.
            self._pipe_socket, child_end = map(resources.enter_context, socket.socketpair())
            resources.enter_context(Children(processes, stop, _run_worker, project, child_end))
            resources.callback(self._close_pipes)

    def train(self, stop: int, unlabelled: tuple[ClickOutage, ...]) -> None:
        """Move the matrix's cursor toward row `stop`, by a second's work or so."""
        first = self._matrix.cursor
        stop = min(stop, first + self._processes * _BATCHES_PER_PROCESS * _MOST_ROWS)
        size = min(max(-(-(stop - first) // self._processes), _LEAST_ROWS), _MOST_ROWS)
        batches = deque(
            _Batch(start, min(start + size, stop), unlabelled) for start in range(first, stop, size)
        )
        while unfinished := [*batches, *filter(None, self._workers.values())]:
            if self._stop.is_set():
                break
            if self._processes == 1:
                batches.popleft().train(self._log, self._matrix)
            else:
                self._serve(batches)
        self._matrix.cursor = min((batch.first for batch in unfinished), default=max(first, stop))

    def _serve(self, batches: deque[_Batch]) -> None:
        while batches and self._free:
            worker = self._free.pop()
            self._workers[worker] = batch = batches.popleft()
            with suppress(ConnectionError):  # reading will find it gone
                worker.send_bytes(msgspec.msgpack.encode(batch))
        ready = wait([self._pipe_socket, *self._workers], _WAIT_S)
        for worker in [worker for worker in self._workers if worker in ready]:
            try:
                request = worker.recv_bytes()
            except EOFError, OSError:  # killed: another takes its batch
                batches.extendleft(filter(None, [self._workers.pop(worker)]))
                self._free = [each for each in self._free if each is not worker]
                worker.close()
            else:
                self._answer(worker, request)
        if self._pipe_socket in ready:
            self._workers[Connection(socket.recv_fds(self._pipe_socket, 1, 1)[1][0])] = None

    def _answer(self, worker: Connection, request: bytes) -> None:
        if not request:
            self._workers[worker] = None
            self._free.append(worker)
            return
        new = msgspec.msgpack.decode(request, type=_NewWords)
        tokens = np.frombuffer(new.tokens, np.int64).reshape(-1, 2).copy()
        starts = np.frombuffer(new.starts, np.float32).reshape(len(tokens), -1).copy()
        letters = np.frombuffer(new.letters, np.uint8).copy()
        words = Words(np.empty(0, np.int32), np.empty((0, 2), np.int64), tokens, letters)
        self._matrix.model.admit(words, np.arange(len(tokens)), starts)
        with suppress(ConnectionError):
            worker.send_bytes(b"")

    def _close_pipes(self) -> None:
        for worker in self._workers:
            worker.close()
