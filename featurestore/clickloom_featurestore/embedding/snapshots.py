"""Durable copies of the matrix: what a writer restarts from, and what past rows are scored with."""

from pathlib import Path

import numpy as np

from clickloom_featurestore.embedding import matrix_file
from clickloom_featurestore.embedding.matrix_file import MatrixFile
from clickloom_featurestore.embedding.snapshot_index import Snapshot, list_snapshots, update_index
from clickloom_featurestore.storage.atomic_files import sync
from clickloom_featurestore.storage.checksums import append_trailer
from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import TOKENIZER_VERSION
from clickloom_models.embedding.state import PER_WORD, State, power_of_two
from clickloom_models.embedding.vocabulary import link_all
from clickloom_models.embedding.word_vectors import WordVectors
from clickloom_models.jit import Array

KEPT = 12


def read(snapshot: Snapshot) -> MatrixFile:
    snapshot.check()
    with snapshot.path.open("rb") as file:
        return matrix_file.map_file(file)


def vectors(snapshot: Snapshot) -> WordVectors:
    saved = read(snapshot)
    matrix_file.check_fingerprint(
        saved.fingerprint, {"tokenizer": TOKENIZER_VERSION}, snapshot.path.parent
    )
    arrays = saved.arrays
    words = arrays["words"].copy()
    buckets, links = np.zeros(power_of_two(len(words)), np.int32), np.zeros(len(words), np.int32)
    link_all(buckets, links, words)
    arrays |= {"buckets": buckets, "links": links}
    return WordVectors(State(*(arrays[name] for name in State._fields)))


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
    matrix_file.write(draft, model.options.fingerprint(), arrays)
    append_trailer(draft)
    sync(draft)
    path = draft.replace(Snapshot.at(folder, model.trained_until_us).path)
    sync(folder)
    update_index(folder, dropped=_missed_least(list_snapshots(folder)))
    return path


def restore(saved: MatrixFile, model: Embedding) -> int:
    """Fill an empty model. Returns the cursor."""
    arrays, state = saved.arrays, model.state
    for name in ("header", "shared", *PER_WORD):
        getattr(state, name)[: len(arrays[name])] = arrays[name]
    link_all(state.buckets, state.links, state.words[: len(model)])
    model.candidates[arrays["candidate_slots"]] = arrays["candidates"]
    return int(arrays["cursor"][0])


def _missed_least(snapshots: list[Snapshot]) -> list[Snapshot]:
    """The ones to drop, so that those kept grow sparser with age."""
    dropped = []
    while len(snapshots) > KEPT:
        times = np.array([snapshot.trained_until_us for snapshot in snapshots], np.float64)
        gaps = (times[2:] - times[:-2]) / np.sqrt(times[-1] - times[:-2])
        dropped.append(snapshots.pop(1 + int(gaps.argmin())))
    return dropped
