"""A tree of dataclasses as one .npz file: its arrays, and the rest as JSON. No pickle."""

import io
import json
import zipfile
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clickloom_models.errors import ClickloomError

FORMAT = 2


def write_archive(path: Path, record: Any) -> None:
    leaves = _flatten(record, "")
    arrays = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, np.ndarray)}
    header = {"format": FORMAT} | {name: leaves[name] for name in leaves if name not in arrays}
    members: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    with path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **members, **arrays)


def read_archive[Record](path: Path, kind: type[Record]) -> Record:
    try:
        with zipfile.ZipFile(path) as file:
            # Reading a member whole checks its CRC before NumPy parses any of it.
            leaves = {
                name.removesuffix(".npy"): np.load(io.BytesIO(file.read(name)), allow_pickle=False)
                for name in file.namelist()
            }
        leaves |= json.loads(leaves["header"].tobytes())
        if leaves["format"] == FORMAT:
            return _build(kind, leaves, "")
    except Exception as error:  # zipfile, zlib and NumPy each fail in several ways of their own.
        raise ClickloomError(
            f"The model {path} is damaged or missing ({error}). Roll back, or train a new one."
        ) from error
    raise ClickloomError(
        f"The model {path} has format {leaves['format']}, and this clickloom reads {FORMAT}."
        " Train a new one."
    )


def _flatten(record: Any, prefix: str) -> dict[str, Any]:
    leaves = {}
    for field in fields(record):
        value, name = getattr(record, field.name), prefix + field.name
        leaves.update(_flatten(value, f"{name}.") if is_dataclass(value) else {name: value})
    return leaves


def _build(kind: Any, leaves: dict[str, Any], prefix: str) -> Any:
    values = []
    for field in fields(kind):
        name = prefix + field.name
        value = _build(field.type, leaves, f"{name}.") if is_dataclass(field.type) else leaves[name]
        values.append(tuple(value) if isinstance(value, list) else value)
    return kind(*values)
