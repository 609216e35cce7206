"""A matrix as a stream of keyed messages, of which only the newest under each key is needed.

The keys form a ring. Message `k` holds rows that have changed, and also every row whose number is
`k` modulo the ring's size. So one turn of the ring holds the whole matrix, and a reader that
applies the newest turn in order ends with the newest value of every row.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from clickloom_featurestore.embedding.matrix import MatrixWriter
from clickloom_featurestore.storage.atomic_files import STORED_NAMES
from clickloom_models.embedding.state import PER_WORD, TRAINED_UNTIL_US, USED
from clickloom_models.embedding.vocabulary import occupy_rows, vacate_rows
from clickloom_models.errors import ClickloomError
from clickloom_models.hashing import combine_each
from clickloom_models.jit import Array

_MESSAGE_BYTES = 900_000


class _Message(msgspec.Struct, rename=STORED_NAMES):
    key: int
    fingerprint: dict[str, Any]
    cursor: int | None  # of the last matrix that was sent whole; None until there is one
    header: list[int]
    shared: memoryview
    rows: memoryview
    arrays: dict[str, memoryview]


class MatrixFeed:
    """Knows what the stream holds of a matrix. Nothing may train during any of its calls."""

    def __init__(self, writer: MatrixWriter) -> None:
        self._writer, self._state = writer, writer.model.state
        state, capacity = self._state, len(self._state.words)
        row_bytes = 8 + sum(getattr(state, name)[:1].nbytes for name in PER_WORD)
        self._half = _MESSAGE_BYTES // row_bytes // 2  # rows of each kind in a message
        self._ring = -(-capacity // self._half)
        columns = np.arange(state.vectors.shape[1] // 2, dtype=np.uint64)
        self._weights = combine_each(columns, columns) | np.uint64(1)
        self._digests = np.zeros(capacity, np.uint64)
        self._key, self._used = -1, 0
        self._cursor: int | None = None

    def apply(self, values: Collection[bytes]) -> None:
        """Take all that is new in the stream, oldest first. The matrix becomes the stream's."""
        if not values:
            return
        state = self._state
        for value in values:
            message = msgspec.msgpack.decode(value, type=_Message)
            self._check(message.fingerprint)
            # Before any vector moves, so that the time never understates what they have seen.
            until_us = max(self._writer.trained_until_us, message.header[TRAINED_UNTIL_US])
            state.header[TRAINED_UNTIL_US] = until_us
            self._writer.reserve(message.header[USED])
            self._write(np.frombuffer(message.rows, np.int64).copy(), message.arrays)
        self._key, self._cursor = message.key, message.cursor
        # Rows past a gap do not count. Only a stream that has lost messages has one.
        self._used = int(np.append(self._digests[: message.header[USED]] > 0, False).argmin())
        self._digests[self._used : self._writer.reserved] = 0
        # Words beyond the stream's are those of a leader that was deposed before it sent them.
        used = max(self._used, len(self._writer.model) if message.cursor is None else 0)
        vacate_rows(state, used + np.flatnonzero(state.words[used : self._writer.reserved]))
        message.header[USED], message.header[TRAINED_UNTIL_US] = used, until_us
        state.shared[:] = np.frombuffer(message.shared, np.float32)
        state.header[:] = message.header
        if message.cursor is not None:
            self._writer.cursor = message.cursor

    def changes(self) -> Iterator[tuple[bytes, bytes]]:
        """Keys and values that bring the stream up to the matrix. If one is lost, start afresh."""
        state, cursor, used = self._state, self._writer.cursor, len(self._writer.model)
        digests = self._digest({name: getattr(state, name)[:used] for name in PER_WORD})
        changed = np.flatnonzero(digests != self._digests[:used])
        while len(changed) or (self._cursor or 0) != cursor:
            # In rising order, so that a stream that is cut short has no gaps among its rows.
            some, self._key = changed[: self._half], (self._key + 1) % self._ring
            self._used = max(self._used, int(some.max(initial=-1)) + 1)
            rows = np.union1d(some, np.arange(self._key, self._used, self._ring))
            self._digests[rows] = digests[rows]
            changed = changed[digests[changed] != self._digests[changed]]
            self._cursor = self._cursor if len(changed) else cursor
            yield b"%d" % self._key, self._encode(rows)

    def _encode(self, rows: Array) -> bytes:
        state, header = self._state, self._state.header.tolist()
        header[USED] = self._used
        arrays = {name: getattr(state, name)[rows].ravel().data for name in PER_WORD}
        fingerprint = self._writer.model.options.fingerprint()
        message = _Message(
            self._key, fingerprint, self._cursor, header, state.shared.data, rows.data, arrays
        )
        return msgspec.msgpack.encode(message)

    def _write(self, rows: Array, received: dict[str, memoryview]) -> None:
        state, arrays = self._state, {}
        for name in PER_WORD:
            ours = getattr(state, name)
            flat = np.frombuffer(received[name], ours.dtype)
            arrays[name] = flat.reshape(len(rows), *ours.shape[1:]).copy()  # aligned
        self._digests[rows] = self._digest(arrays)
        words = arrays.pop("words")
        moved = state.words[rows] != words
        vacate_rows(state, rows[moved])
        for name, values in arrays.items():
            getattr(state, name)[rows] = values
        occupy_rows(state, rows[moved], words[moved])

    def _digest(self, arrays: Mapping[str, Array]) -> Array:
        """Never 0. The arrays that are left out change only when these do."""
        owners = combine_each(arrays["words"].view(np.uint64), arrays["counts"].view(np.uint64))
        return (arrays["vectors"].view(np.uint64) @ self._weights + owners).clip(min=1)

    def _check(self, fingerprint: dict[str, Any]) -> None:
        for name, ours in self._writer.model.options.fingerprint().items():
            if fingerprint.get(name) != ours:
                raise ClickloomError(
                    f"The cluster trains its embedding with {name} = {fingerprint.get(name)!r}, "
                    f"and this host has {ours!r}. Use the same clickloom.toml on every host."
                )
