"""The page of JSON that starts a matrix file. Reading this loads no numerical library."""

import math
import os
from pathlib import Path
from string import ascii_letters
from typing import Any, BinaryIO

import msgspec

from clickloom_featurestore.storage.atomic_files import STORED_NAMES, decode_record
from clickloom_featurestore.storage.damage import REBUILD, DamageError

FORMAT = 1
PAGE, ALIGNMENT = 4096, 64


class Header(msgspec.Struct, rename=STORED_NAMES):
    format: int
    fingerprint: dict[str, Any]
    layout: dict[str, tuple[str, tuple[int, ...]]]  # each array's type, such as int32, and shape

    def places(self) -> tuple[dict[str, int], int]:
        """Where each array starts in the file, and where the last ends."""
        offsets, size = {}, PAGE
        for name, (dtype, shape) in self.layout.items():
            offsets[name], item_bytes = size, int(dtype.lstrip(ascii_letters)) // 8
            size += -(-math.prod(shape) * item_bytes // ALIGNMENT) * ALIGNMENT
        return offsets, size


def read_header(file: BinaryIO) -> Header:
    path = Path(file.name)
    header = decode_record(os.pread(file.fileno(), PAGE, 0), Header, FORMAT, path, REBUILD)
    if os.fstat(file.fileno()).st_size < header.places()[1]:
        raise DamageError(path, "it is cut short", REBUILD)
    return header
