"""Giving freed memory back to the system. This is glibc's call, so it is Linux's alone."""

import ctypes
import sys


def return_freed_memory() -> None:
    """After rare, large work. It is not for speed: holes left in the heap would stay resident."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
