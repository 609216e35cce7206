from itertools import pairwise

import numpy as np

from clickloom_featurestore.catalogue.text_pool import TextPool


def pool_of(stored, asked, **options):
    def fetch(keys):
        asked.extend(keys := [int.from_bytes(key, "big") for key in keys])
        return [stored[key].encode() if key in stored else None for key in keys]

    pool = TextPool(fetch, **options)

    def get(keys):
        offsets, data = pool.get(np.array(keys, np.uint64))
        return [str(data[start:stop], "utf-8") for start, stop in pairwise(offsets)]

    return get


def test_a_text_is_fetched_once_and_one_not_stored_yet_is_asked_for_again():
    get = pool_of(stored := {1: "montre dorée"}, asked := [])
    assert get([1, 0, 2, 1]) == ["montre dorée", "", "", "montre dorée"]
    stored[2] = "late"
    assert get([2, 1]) == ["late", "montre dorée"] and asked == [1, 2, 2]


def test_requests_larger_than_the_pool_are_right():
    draw = np.random.default_rng(0)
    stored = {key: str(key) * (key % 9) for key in draw.integers(1, 2**63, 100).tolist()}
    get = pool_of(stored, [], size=1024)
    for size in draw.integers(0, 40, 200) ** 2 // 40:
        keys = draw.choice(list(stored), size).tolist()
        assert get(keys) == [stored[key] for key in keys]
