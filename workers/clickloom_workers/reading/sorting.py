"""Sorting more rows than fit in memory. Nearly sorted rows are written once and read once."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from clickloom_models.jit import Array

# A row's `major` and `minor` columns. No two rows have the same.
Key = tuple[int, int]

# Shuffled rows take one more pass beyond RUN_BYTES * MAX_OPEN_BLOCKS, which is 20 GiB.
RUN_BYTES = 128 << 20
BLOCK_BYTES = 2 << 20
MAX_OPEN_BLOCKS = 160


class Spool:
    """Frames put aside in a file with no name, which a killed process does not leave behind."""

    def __init__(self, scratch: Path) -> None:
        self._file = tempfile.SpooledTemporaryFile(BLOCK_BYTES, dir=str(scratch))  # noqa: SIM115

    def put(self, frame: pl.DataFrame) -> range:
        data = io.BytesIO()
        frame.write_ipc_stream(data, compression="uncompressed")
        start = self._file.seek(0, io.SEEK_END)
        return range(start, start + self._file.write(data.getbuffer()))

    def get(self, extent: range) -> pl.DataFrame:
        self._file.seek(extent.start)
        # Arrow uses the bytes where they are; Polars would copy them and check them again.
        return pl.DataFrame(pa.ipc.open_stream(self._file.read(len(extent))).read_all())

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True, slots=True)
class _Block:
    first: Key
    last: Key
    extent: range


class Sorter:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._held: list[pl.DataFrame] = []
        self._held_bytes = 0
        self._runs: list[list[_Block]] = []

    def add(self, frame: pl.DataFrame) -> None:
        """A column of nothing but nulls is left out, and may be missing from the batches."""
        if frame.height:
            frame = pl.DataFrame([c for c in frame.get_columns() if c.null_count() < len(c)])
            self._held.append(frame)
            self._held_bytes += _bytes_of(frame)
        if self._held_bytes >= RUN_BYTES:
            self._spill()

    def batches(self, rows: int) -> Iterator[pl.DataFrame]:
        """All that was added, in order, `rows` at a time."""
        if self._runs:
            self._spill()
            while _most_open(self._runs) > MAX_OPEN_BLOCKS:
                starts = range(0, len(self._runs), MAX_OPEN_BLOCKS)
                groups = [self._runs[start : start + MAX_OPEN_BLOCKS] for start in starts]
                self._runs = [self._write(self._merge(group)) for group in groups]
        waiting = None
        for frame in self._merge(self._runs) if self._runs else self._take_held():
            waiting = frame if waiting is None else pl.concat([waiting, frame], how="diagonal")
            while waiting.height >= rows:
                yield waiting[:rows].rechunk()
                waiting = waiting[rows:]
        if waiting is not None and waiting.height:
            yield waiting.rechunk()

    def _take_held(self) -> list[pl.DataFrame]:
        held, self._held, self._held_bytes = self._held, [], 0
        return [_sorted(held)] if held else []

    def _spill(self) -> None:
        self._runs.append(self._write(self._take_held()))

    def _write(self, frames: Iterable[pl.DataFrame]) -> list[_Block]:
        return [
            _Block(key_at(block, 0), key_at(block, -1), self._spool.put(block))
            for frame in frames
            for block in frame.iter_slices(max(1, frame.height * BLOCK_BYTES // _bytes_of(frame)))
        ]

    def _merge(self, runs: list[list[_Block]]) -> Iterator[pl.DataFrame]:
        """Open the blocks by their first keys. Rows before the next block's first are final."""
        blocks = sorted((block for run in runs for block in run), key=lambda block: block.first)
        step = max(1, MAX_OPEN_BLOCKS // 16)
        opened: list[pl.DataFrame] = []
        for stop in range(step, len(blocks) + step, step):
            opened += [self._spool.get(block.extent) for block in blocks[stop - step : stop]]
            bound = blocks[stop].first if stop < len(blocks) else None
            cuts = [(f, _rows_before(f, bound) if bound else f.height) for f in opened]
            opened = [frame[cut:] for frame, cut in cuts if cut < frame.height]
            yield _sorted([frame[:cut] for frame, cut in cuts if cut])


def key_at(frame: pl.DataFrame, row: int) -> Key:
    return frame["major"][row], frame["minor"][row]


def _keys(frame: pl.DataFrame) -> tuple[Array, Array]:
    return frame["major"].to_numpy(), frame["minor"].to_numpy()


def _bytes_of(frame: pl.DataFrame) -> int:
    """Polars leaves out the 16 bytes that each text value takes, even a null one."""
    return int(frame.estimated_size()) + 16 * frame.width * frame.height


def _sorted(frames: list[pl.DataFrame]) -> pl.DataFrame:
    frame = pl.concat(frames, how="diagonal")
    major, minor = _keys(frame)
    order = np.lexsort((minor, major))
    return frame if (np.diff(order) == 1).all() else frame.rechunk()[order]


def _rows_before(frame: pl.DataFrame, bound: Key) -> int:
    major, minor = _keys(frame)
    start, stop = np.searchsorted(major, [bound[0], bound[0] + 1])
    return int(start + np.searchsorted(minor[start:stop], bound[1]))


def _most_open(runs: list[list[_Block]]) -> int:
    """The largest number of blocks that span one key."""
    edges = sorted(e for run in runs for block in run for e in ((block.first, -1), (block.last, 1)))
    return -int(np.cumsum([change for _, change in edges]).min())
