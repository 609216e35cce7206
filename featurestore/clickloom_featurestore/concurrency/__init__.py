"""Threads and processes: prefetching, low priority, and calls from a forked process."""
