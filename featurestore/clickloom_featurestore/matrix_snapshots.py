"""Durable copies of the matrix: what a writer restarts from, and what past rows are scored with."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickloom_featurestore import matrix_file
from clickloom_featurestore.durable import sync
from clickloom_featurestore.matrix_file import MatrixFile
from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import TOKENIZER_VERSION
from clickloom_models.embedding.state import PER_WORD, State, power_of_two
from clickloom_models.embedding.vocabulary import link_all
from clickloom_models.embedding.word_vectors import WordVectors
from clickloom_models.jit import Array

KEPT = 12


class Snapshot(NamedTuple):
    trained_until_us: int
    path: Path

    def read(self) -> MatrixFile:
        with self.path.open("rb") as file:
            return matrix_file.map_file(file)

    def vectors(self) -> WordVectors:
        saved = self.read()
        matrix_file.check_shape(saved.shape, {"tokenizer": TOKENIZER_VERSION}, self.path.parent)
        arrays = saved.arrays
        words = arrays["words"].copy()
        buckets, links = (
            np.zeros(power_of_two(len(words)), np.int32),
            np.zeros(len(words), np.int32),
        )
        link_all(buckets, links, words)
        arrays |= {"buckets": buckets, "links": links}
        return WordVectors(State(*(arrays[name] for name in State._fields)))


def list_snapshots(folder: Path) -> list[Snapshot]:
    """Oldest first."""
    paths = (path for path in folder.glob("*.snapshot") if path.stem.isdecimal())
    return sorted(Snapshot(int(path.stem), path) for path in paths)


def save(folder: Path, model: Embedding, cursor: int) -> Path:
    slots = np.flatnonzero(model.candidates)
    arrays: dict[str, Array] = {name: getattr(model.state, name)[: len(model)] for name in PER_WORD}
    arrays |= {
        "shared": model.state.shared,
        "candidate_slots": slots,
        "candidates": model.candidates[slots],
        "cursor": np.array([cursor], np.int64),
        "header": model.state.header,  # last: other processes may train while the rest is copied
    }
    draft = folder / ".snapshot.draft"
    matrix_file.write(draft, model.options.shape(), arrays)
    sync(draft)
    path = draft.replace(folder / f"{model.trained_until_us:020}.snapshot")
    sync(folder)
    _thin(folder)
    return path


def restore(saved: MatrixFile, model: Embedding) -> int:
    """Fill an empty model. Returns the cursor."""
    arrays, state = saved.arrays, model.state
    for name in ("header", "shared", *PER_WORD):
        getattr(state, name)[: len(arrays[name])] = arrays[name]
    link_all(state.buckets, state.links, state.words[: len(model)])
    model.candidates[arrays["candidate_slots"]] = arrays["candidates"]
    return int(arrays["cursor"][0])


def _thin(folder: Path) -> None:
    """Drop the snapshots missed least, so that those kept grow sparser with age."""
    snapshots = list_snapshots(folder)
    while len(snapshots) > KEPT:
        times = np.array([snapshot.trained_until_us for snapshot in snapshots], np.float64)
        gaps = (times[2:] - times[:-2]) / np.sqrt(times[-1] - times[:-2])
        snapshots.pop(1 + int(gaps.argmin())).path.unlink(missing_ok=True)
