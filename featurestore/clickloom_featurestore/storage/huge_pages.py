"""Mapping a shared table in 2 MiB pages. With small ones, nearly every probe misses the TLB,
and counting into the default table takes 12% longer.

Linux gives them only where a mapping's address is a multiple of their size. It does not choose such
an address for /dev/shm, and Python's `mmap` cannot ask for one.
"""

import ctypes
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from clickloom_featurestore.storage.atomic_files import reserve_space
from clickloom_models.jit import Array

_PAGE_BYTES = 2 << 20
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
_map_at = ctypes.CFUNCTYPE(
    ctypes.c_void_p,
    *(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64),
    use_errno=True,
)(("mmap", ctypes.CDLL(None)))


def _aligned(descriptor: int, size: int, protection: int) -> tuple[mmap.mmap, int]:
    """An unused region with the file laid over a part of it, and where that part starts."""
    region = mmap.mmap(-1, size + _PAGE_BYTES, mmap.MAP_PRIVATE, protection)
    base = np.frombuffer(region, np.uint8).ctypes.data
    address, flags = base + -base % _PAGE_BYTES, mmap.MAP_SHARED | _MAP_FIXED
    if _map_at(address, size, protection, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return region, address - base


def map_new(descriptor: int, size: int) -> Array:
    """Size an empty file, reserve its space, and map it to write."""
    os.ftruncate(descriptor, size)
    region, offset = _aligned(descriptor, size, mmap.PROT_READ | mmap.PROT_WRITE)
    for start in range(0, size, _PAGE_BYTES):
        os.pwrite(descriptor, b"\0", start)  # a hole is not collapsed
    with suppress(OSError):  # before Linux 6.1, or short of whole pages, small ones stay
        region.madvise(_MADV_COLLAPSE, offset, size - size % _PAGE_BYTES)
    reserve_space(descriptor, size)
    return np.frombuffer(region, np.uint8, size, offset)


def map_to_read(path: Path) -> Array:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        region, offset = _aligned(file.fileno(), size, mmap.PROT_READ)
    return np.frombuffer(region, np.uint8, size, offset)
