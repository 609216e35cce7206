"""A partition's progress in event time, which timestamp outliers do not move.

A message moves it forward only if at least half of the next `LOOKAHEAD` messages are stamped no
earlier. So in a sorted partition each message's progress is its own time, and a real jump is
followed at once. It falls again if all of those messages are behind it.
"""

import numpy as np

from clickloom_models.jit import Array, kernel

LOOKAHEAD = 64  # over twice the impressions of a page, which could all have one wrong timestamp


@kernel
def _progress(times_us: Array, reached_us: int) -> Array:
    found_us = np.empty_like(times_us)
    for at in range(len(times_us)):
        time_us, following_us = times_us[at], times_us[at + 1 : at + 1 + LOOKAHEAD]
        threshold_us, no_earlier = max(time_us, reached_us), 0
        for each_us in following_us:
            no_earlier += each_us >= threshold_us
        if time_us > reached_us:
            if 2 * no_earlier >= len(following_us):
                reached_us = time_us
        elif no_earlier == 0 and len(following_us) == LOOKAHEAD:
            reached_us = time_us
        found_us[at] = reached_us
    return found_us


class ProgressTracker:
    """Progress is provisional for the last `LOOKAHEAD` messages. `settled_us` excludes them."""

    def __init__(self, settled_us: int) -> None:
        self.settled_us = settled_us
        self._offsets = self._times_us = np.zeros(0, np.int64)

    def advance(self, offsets: Array, times_us: Array) -> tuple[Array, Array]:
        """Take the next messages that have a time.

        Returns offsets and the progress at each, starting with those that were provisional.
        """
        offsets = np.concatenate((self._offsets, offsets))
        times_us = np.concatenate((self._times_us, times_us))
        found_us = _progress(times_us, self.settled_us)
        if len(found_us) > LOOKAHEAD:
            self.settled_us = int(found_us[-LOOKAHEAD - 1])
        self._offsets, self._times_us = offsets[-LOOKAHEAD:], times_us[-LOOKAHEAD:]
        return offsets, found_us
