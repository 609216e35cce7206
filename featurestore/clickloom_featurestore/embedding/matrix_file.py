"""The file format of the live matrix and its snapshots: a page of JSON, then arrays to map."""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from clickloom_featurestore.embedding.header import FORMAT, PAGE, Header, read_header
from clickloom_models.embedding.state import Layout
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array


@dataclass(frozen=True, slots=True)
class MatrixFile:
    fingerprint: dict[str, Any]  # `EmbeddingOptions.fingerprint()` of its writer
    arrays: dict[str, Array]
    offsets: dict[str, int]  # where each array starts in the file


def create(file: BinaryIO, fingerprint: dict[str, Any], layout: Layout) -> dict[str, int]:
    """Make `file` hold arrays of zeros, which take no room on disk. Returns their offsets."""
    offsets, size = (header := Header(FORMAT, fingerprint, layout)).places()
    file.write(msgspec.json.encode(header).ljust(PAGE))
    file.truncate(size)
    file.flush()
    return offsets


def write(path: Path, fingerprint: dict[str, Any], arrays: dict[str, Array]) -> None:
    with path.open("wb") as file:
        layout = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
        for name, offset in create(file, fingerprint, layout).items():
            file.seek(offset)
            file.write(arrays[name].reshape(-1).data)


def map_file(file: BinaryIO) -> MatrixFile:
    """Map an open file, for writing if it was opened so. The arrays outlive `file`."""
    offsets, size = (header := read_header(file)).places()
    access = mmap.ACCESS_WRITE if file.writable() else mmap.ACCESS_READ
    memory = mmap.mmap(file.fileno(), size, access=access)
    arrays = {
        name: np.frombuffer(memory, dtype, math.prod(shape), offsets[name]).reshape(shape)
        for name, (dtype, shape) in header.layout.items()
    }
    return MatrixFile(header.fingerprint, arrays, offsets)


def check_fingerprint(found: dict[str, Any], wanted: dict[str, Any], folder: Path) -> None:
    for name, value in wanted.items():
        if found.get(name) != value:
            raise ClickloomError(
                f"The embedding in {folder} was trained with {name} = {found.get(name)!r}, "
                f"not {value!r}. Change it back, or run `clickloom rebuild --embedding`."
            )
