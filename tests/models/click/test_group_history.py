import numpy as np
import pytest

from clickloom_models.click.group_history import replay

RANDOM = np.random.default_rng(0)
KEYS = RANDOM.integers(0, 30, (1, 1000)).astype(np.uint64)
POSITIONS = RANDOM.integers(1, 4, 1000)
CLICKED = RANDOM.random(1000) < 0.5 / POSITIONS
TIMES = np.arange(1000) // 7


def replayed(clicked, most_entries=100):
    return replay(
        ("segment_ad",),
        KEYS,
        times_us=TIMES,
        positions=POSITIONS,
        clicked=clicked,
        weights=np.ones(1000),
        most_entries=most_entries,
    )


@pytest.mark.parametrize("row", [0, 62, 125, 500, 503, 800])
def test_labels_from_a_rows_own_time_on_do_not_reach_it(row):
    before, after = replayed(CLICKED)[1], replayed(CLICKED ^ (TIMES[row] <= TIMES))[1]
    until = TIMES[row] >= TIMES
    np.testing.assert_array_equal(before[:, until], after[:, until])
    assert not np.array_equal(before, after, equal_nan=True)


def test_full_table_keeps_the_commonest_keys_with_their_clicks():
    history, _ = replayed(CLICKED, most_entries=5)
    out = np.empty((2, 40), np.float32)
    history.look_up(np.arange(40, dtype=np.uint64)[None], out)
    kept, keys = np.flatnonzero(~np.isnan(out[0])), KEYS[0].astype(int)
    counts = np.bincount(keys)
    assert sorted(counts[kept]) == sorted(counts[1:])[-5:]
    clicks = out[0, kept] * (out[1, kept] + 1) - 1
    assert clicks == pytest.approx(np.bincount(keys, CLICKED)[kept], abs=1e-4)
    assert out[1, kept] == pytest.approx(np.bincount(keys, 0.5 / POSITIONS)[kept], rel=0.2)
