"""English words that say nothing of what is wanted.

"free", "off", "now", "no" and the like are kept: in an ad they draw clicks.
"""

import numpy as np

from clickloom_models.jit import Array, inline_kernel, load_word

STOP_WORDS = (
    "a an and are as at be been but by for from had has have he her his i if in into is it its "
    "me my of on or our she so than that the their them then there these they this those to "
    "was we were what when where which who will with would you your"
)
_SPREAD = 0x9E3779B97F4A7C15
_BITS = 10


def _table() -> tuple[Array, np.uint64]:
    """A perfect hash table of the stop words, and its multiplier.

    None is longer than seven bytes, so each is its own key.
    """
    keys = np.array([int.from_bytes(word.encode(), "little") for word in STOP_WORDS.split()], "u8")
    factor = _SPREAD
    while len(set(slots := keys * np.uint64(factor) >> np.uint64(64 - _BITS))) < len(keys):
        factor = factor * _SPREAD % (1 << 64)
    table = np.zeros(1 << _BITS, np.uint64)
    table[slots] = keys
    return table, np.uint64(factor)


_TABLE, _FACTOR = _table()


@inline_kernel
def is_stop_word(text: Array, start: int, stop: int) -> bool:
    """`text` must have eight bytes to read from `start`, and the word none that is zero."""
    spare = np.uint64(64 - 8 * min(stop - start, 8))
    key = load_word(text, start) << spare >> spare
    return bool(_TABLE[key * _FACTOR >> np.uint64(64 - _BITS)] == key)
