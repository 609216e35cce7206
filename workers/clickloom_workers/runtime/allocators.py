"""What the allocators do with freed memory. These are glibc's calls, so they are Linux's alone."""

import ctypes
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """Else each batch's buffers are faulted in afresh.

    It holds for the whole process, so only the command line calls it, before Polars is imported.
    """
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:5000")
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def return_freed_memory() -> None:
    """After work that is rare and large. The holes it leaves in the heap would stay resident."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
