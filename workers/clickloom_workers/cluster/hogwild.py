"""Training one mapped matrix from the log, in any number of processes.

Each process reads, tokenizes, counts and learns its own rows, without locks. Only giving a word its
row is left to the matrix's owner, since a kill in the middle of that would break the vocabulary.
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

_LEAST_ROWS, _MOST_ROWS = 1 << 10, 1 << 16  # in one lesson
_LESSONS = 4  # for each process in one call, after which all stand still
_WAIT_S = 0.5
_CANDIDATES = "live.candidates"


class _Lesson(msgspec.Struct):
    first: int
    stop: int
    unlabelled: tuple[ClickOutage, ...]

    def train_on_rows(self, folder: Path, model: MatrixWriter | Embedding) -> None:
        with open_log(folder) as log:
            rows = log.numbered(IMPRESSIONS, self.first, self.stop).select(TRAINING_COLUMNS)
            train_on_rows(model, log, rows.collect(), self.unlabelled)


class _NewWords(msgspec.Struct):
    tokens: bytes
    letters: bytes
    starts: bytes


class _Apprentice(Embedding):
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


def _help(stop: Event, project: Project, lobby: socket.socket) -> None:
    """Says it is free with an empty message, and is answered with a lesson."""
    owner, theirs = Pipe()
    with suppress(EOFError, ConnectionError):  # the owner is leaving
        with theirs:
            socket.send_fds(lobby, [b"+"], [theirs.fileno()])
        model = None
        while not stop.is_set():
            owner.send_bytes(b"")
            while not owner.poll(_WAIT_S):
                if stop.is_set():
                    return
            lesson = msgspec.msgpack.decode(owner.recv_bytes(), type=_Lesson)
            model = _Apprentice(project, owner) if model is None else model
            lesson.train_on_rows(project.log, model)
    stop.wait()


class Hogwild:
    """With one process, that is the caller's. With more, the caller hands out their work."""

    def __init__(
        self,
        project: Project,
        matrix: MatrixWriter,
        processes: int,
        stop: Event,
        resources: ExitStack,
    ) -> None:
        self._log, self._matrix, self._processes, self._stop = project.log, matrix, processes, stop
        self._helpers: dict[Connection, _Lesson | None] = {}  # with the lesson in hand
        self._free: list[Connection] = []
        if processes > 1:
            path = project.matrix / _CANDIDATES
            path.unlink(missing_ok=True)  # the helpers of a killed owner may still be counting
            path.write_bytes(matrix.model.candidates.data)
            resources.callback(path.unlink)
            matrix.model.candidates = _map_candidates(project)
            # Each helper, and each that replaces one, sends its own pipe through this.
            self._lobby, door = map(resources.enter_context, socket.socketpair())
            resources.enter_context(Children(processes, stop, _help, project, door))
            resources.callback(self._dismiss)

    def train(self, stop: int, unlabelled: tuple[ClickOutage, ...]) -> None:
        """Move the matrix's cursor toward row `stop`, by a second's work or so."""
        first = self._matrix.cursor
        stop = min(stop, first + self._processes * _LESSONS * _MOST_ROWS)
        size = min(max(-(-(stop - first) // self._processes), _LEAST_ROWS), _MOST_ROWS)
        lessons = deque(
            _Lesson(start, min(start + size, stop), unlabelled)
            for start in range(first, stop, size)
        )
        while unfinished := [*lessons, *filter(None, self._helpers.values())]:
            if self._stop.is_set():
                break
            if self._processes == 1:
                lessons.popleft().train_on_rows(self._log, self._matrix)
            else:
                self._serve(lessons)
        self._matrix.cursor = min((lesson.first for lesson in unfinished), default=max(first, stop))

    def _serve(self, lessons: deque[_Lesson]) -> None:
        while lessons and self._free:
            helper = self._free.pop()
            self._helpers[helper] = lesson = lessons.popleft()
            with suppress(ConnectionError):  # reading will find it gone
                helper.send_bytes(msgspec.msgpack.encode(lesson))
        ready = wait([self._lobby, *self._helpers], _WAIT_S)
        for helper in [helper for helper in self._helpers if helper in ready]:
            try:
                request = helper.recv_bytes()
            except (EOFError, OSError):  # killed: another takes its lesson
                lessons.extendleft(filter(None, [self._helpers.pop(helper)]))
                self._free = [each for each in self._free if each is not helper]
                helper.close()
            else:
                self._answer(helper, request)
        if self._lobby in ready:
            self._helpers[Connection(socket.recv_fds(self._lobby, 1, 1)[1][0])] = None

    def _answer(self, helper: Connection, request: bytes) -> None:
        if not request:
            self._helpers[helper] = None
            self._free.append(helper)
            return
        new = msgspec.msgpack.decode(request, type=_NewWords)
        tokens = np.frombuffer(new.tokens, np.int64).reshape(-1, 2).copy()
        starts = np.frombuffer(new.starts, np.float32).reshape(len(tokens), -1).copy()
        letters = np.frombuffer(new.letters, np.uint8).copy()
        words = Words(np.empty(0, np.int32), np.empty((0, 2), np.int64), tokens, letters)
        self._matrix.model.admit(words, np.arange(len(tokens)), starts)
        with suppress(ConnectionError):
            helper.send_bytes(b"")

    def _dismiss(self) -> None:
        for helper in self._helpers:
            helper.close()
