import numpy as np
import pytest

from clickloom_workers.kafka.progress import LOOKAHEAD, ProgressTracker

TODAY = 10**15


def progress_of(times, at_once):
    """At each message in the end, and as it was settled after each fetch."""
    progress, found, settled = ProgressTracker(0), np.zeros(len(times), np.int64), []
    for first in range(0, len(times), at_once):
        offsets = np.arange(first, min(first + at_once, len(times)))
        offsets, values = progress.advance(offsets, times[offsets])
        found[offsets] = values
        settled.append(progress.settled_us)
    return found, settled


@pytest.mark.parametrize("at_once", [1, 7, 5000])
def test_each_usual_message_keeps_its_time_among_outliers_on_both_sides(at_once):
    random = np.random.default_rng(0)
    times = 1000 + random.integers(0, 3, 5000).cumsum() + 10**9 * (np.arange(5000) > 3000)
    usual = random.random(5000) > 0.02
    usual[0], usual[-LOOKAHEAD:] = False, True
    times[~usual] = random.choice([1, TODAY], np.count_nonzero(~usual))
    times[0] = TODAY
    found, settled = progress_of(times, at_once)
    assert (found[usual] == times[usual]).all()
    assert found.max() < TODAY and settled == sorted(settled)


def test_progress_comes_back_after_a_long_run_of_wrong_times():
    times = np.arange(1, 1001)
    times[100:300] = TODAY
    found, _ = progress_of(times, 50)
    assert (found[300:] == times[300:]).all()
