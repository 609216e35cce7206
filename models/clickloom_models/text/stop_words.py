"""English words that say nothing of what is wanted.

"free", "off", "now", "no" and the like are kept: in an ad they draw clicks.
"""

import numpy as np

from clickloom_models.jit import Array, load_word, step

STOP_WORDS = (
    "a an and are as at be been but by for from had has have he her his i if in into is it its "
    "me my of on or our she so than that the their them then there these they this those to "
    "was we were what when where which who will with would you your"
)
_BITS = 9
_SPREAD = 0x9E3779B97F4A7C15


def _table() -> Array:
    """Open addressing. No stop word is longer than seven bytes, so each is its own key."""
    table = np.zeros(2 << _BITS, np.uint64)
    for word in STOP_WORDS.split():
        key = int.from_bytes(word.encode(), "little")
        slot = key * _SPREAD % (1 << 64) >> (64 - _BITS)
        while table[slot]:
            slot += 1
        table[slot] = key
    return table


_TABLE = _table()


@step
def is_stop_word(text: Array, start: int, stop: int) -> bool:
    """`text` must have eight bytes to read from `start`."""
    if stop - start > 7:
        return False
    key = load_word(text, start) & ((np.uint64(1) << np.uint64(8 * (stop - start))) - np.uint64(1))
    slot = np.int64(key * np.uint64(_SPREAD) >> np.uint64(64 - _BITS))
    while _TABLE[slot] != 0 and _TABLE[slot] != key:
        slot += 1
    return bool(_TABLE[slot] != 0)
