"""What each character is to the tokenizer.

The ranges are spelled out, not taken from `unicodedata`, so that every Python gives the same words.
"""

from collections.abc import Iterator

import numpy as np

from clickloom_models.jit import Array, inline_kernel

# From HAN on are the scripts written without spaces.
BREAK, LETTER, DIGIT, JOINER, COMMA, SIGN, SYMBOL, MARK, HAN, HIRAGANA, KATAKANA, THAI = range(12)

_RANGES = (  # later ones override earlier ones; whatever is left is a letter
    (BREAK, "0-bf d7 f7 589 5be 60c 61b 61f 6d4 964-965 1680 2000-2bff 2e00-2e7f 3000-303f"),
    (BREAK, "fe00-fe6f feff fff0-ffff"),
    (LETTER, "41-5a 61-7a"),
    (DIGIT, "30-39"),
    (JOINER, "26 27 2e"),
    (COMMA, "2c"),
    (HAN, "3005-3007 3400-4dbf 4e00-9fff f900-faff"),
    (HIRAGANA, "3041-309f"),
    (KATAKANA, "30a1-30fa 30fc-30ff 31f0-31ff"),
    (THAI, "e01-eff 1000-109f 1780-17d3"),  # with Lao, Burmese and Khmer
    (MARK, "e31 e34-e3a e47-e4e eb1 eb4-ebc ec8-ece 102b-103e 17b4-17d3"),
    (BREAK, "e2f e4f e5a-e5b 104a-104b 17d4-17da 30a0 30fb"),
    (SIGN, "24-25 a2-a5 e3f 20a0-20cf"),
    (SYMBOL, "2600-27bf 2b50"),
)


def code_points(ranges: str) -> Iterator[int]:
    """Those of hexadecimal ranges, as in "26 30-39"."""
    for span in ranges.split():
        first, _, last = span.partition("-")
        yield from range(int(first, 16), int(last or first, 16) + 1)


def _kinds() -> Array:
    kinds = np.full(1 << 16, LETTER, np.uint8)
    for kind, ranges in _RANGES:
        kinds[list(code_points(ranges))] = kind
    return kinds


KINDS = _kinds()


@inline_kernel
def read_character(kinds: Array, text: Array, at: int, stop: int) -> tuple[int, int]:
    """The kind of the UTF-8 character at `at`, and where the next begins. The end is a break."""
    if at >= stop:
        return BREAK, stop
    lead = int(np.int64(text[at]))
    if lead < 0x80:
        return int(np.int64(kinds[lead])), at + 1
    size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    after = min(at + size, stop)
    point = lead & (0x7F >> size)
    for following in range(at + 1, after):
        point = (point << 6) | (text[following] & 0x3F)
    if point < 0x10000:
        return int(np.int64(kinds[point])), after
    if point < 0x20000:
        return SYMBOL if point >= 0x1F000 else LETTER, after
    return HAN if point < 0x40000 else BREAK, after
