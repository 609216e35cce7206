import numpy as np
import pytest

from clickloom_featurestore.storage.hash_table import COLD, ENTRY
from clickloom_featurestore.storage.read_cache import ReadCache
from clickloom_featurestore.storage.signals import Signals


class Database:
    """Key k has k % 3 entries, each holding k plus `offset`."""

    def __init__(self):
        self.asked, self.offset = [], 0

    def get(self, keys, change, flushes):
        numbers = [int.from_bytes(key, "big") for key in keys]
        self.asked += numbers
        return [np.full(3 * (k % 3), k + self.offset, np.uint64).tobytes() or None for k in numbers]


def read(cache, keys, changes=0):
    entries, counts = np.zeros(2 * len(keys), ENTRY), np.full(len(keys), COLD)
    cache.settle(np.array(keys, np.uint64), entries, counts, Signals(changes=changes))
    return [entries["first"][2 * at :][:count].tolist() for at, count in enumerate(counts)]


def test_a_key_is_fetched_once_until_the_next_flush_even_if_it_is_absent():
    cache = ReadCache(database := Database())
    assert read(cache, [1, 2, 3, 2]) == [[1], [2, 2], [], [2, 2]]
    database.offset = 100
    assert read(cache, [3, 2, 4]) == [[], [2, 2], [104]] and database.asked == [1, 2, 3, 4]
    assert read(cache, [2], changes=1) == [[102, 102]]


def test_requests_larger_than_the_cache_are_right():
    cache, draw = ReadCache(Database(), entries=64), np.random.default_rng(0)
    pool = draw.integers(1, 2**63, 200)
    for size in draw.integers(1, 300, 30):
        keys = draw.choice(pool, size).tolist()
        assert read(cache, keys) == [[key] * (key % 3) for key in keys]


def test_a_failed_fetch_leaves_no_key_half_known():
    cache = ReadCache(database := Database())
    database.offset = None
    with pytest.raises(TypeError):
        read(cache, [1])
    database.offset = 0
    assert read(cache, [1]) == [[1]]
