import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickloom_models.strings import Strings
from clickloom_models.text import tokens
from clickloom_models.text.normalize import fold_case
from clickloom_models.text.stop_words import STOP_WORDS
from clickloom_models.text.tokens import MAX_WORDS, AdTexts, TextColumn
from tests.models.text.words import words_of

ASCII = st.text(st.characters(max_codepoint=127))
DENSE = st.text("aB1$%.,' \t東京のホกิ★\u2019\u00df")
PIECES = st.sampled_from(
    [" ", " ", "\t", ".", "@", "[", "`", "{", "7", "The", "AZ", "az" * 15, "q"]
)


def column(*texts):
    return TextColumn.of(Strings.of(texts))


def hashes(texts, row):
    text_of, bounds, found, _ = texts.words
    return found[bounds[text_of[row], 0] : bounds[text_of[row] + 1, 0], 0].tolist()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Only $35.90 at WatchCo.com.", "only $35.90 watchco.com"),
        ("20% off 1,000 items,today", "20% off 1,000 items today"),
        ("Men\u2019s pac-man, AT&T & 5€ €5", "men's pac man at&t 5€ €5"),
        ("\uff37atch Straße КУПИТЬ", "watch strasse купить"),
        ("किताब। 서울 호텔", "किताब 서울 호텔"),
        ("\u0130STANBUL gold\u200bwatch", "istanbul gold watch"),
        ("手表abc", "手 手表 表 abc"),
        ("東京のホテル", "東 東京 京 の ホテ テル"),
        ("ข้อมือ", "ข้อ อมื มือ"),
        ("sale★🔥", "sale ★ 🔥"),
        (STOP_WORDS.upper(), ""),
        ("x" * 65 + " y\0z", "y z"),
        (None, ""),
    ],
)
def test_text_splits_into_its_words(text, words):
    assert words_of(column(text), 0) == words.split()


def test_words_past_the_limit_are_ignored():
    texts = column("x " * 10_000, "東" * 10_000, "last")
    assert [len(words_of(texts, row)) for row in range(3)] == [MAX_WORDS, MAX_WORDS, 1]


def test_invalid_utf8_is_a_break():
    offsets = np.frombuffer(np.array([0, 8]).tobytes(), np.int64)
    strings = Strings(offsets, np.frombuffer(b"ab\xffcd \xe6\x9d", np.uint8))
    assert words_of(TextColumn.of(strings), 0) == ["ab", "cd"]


@settings(deadline=None)
@given(st.lists(st.text() | ASCII | DENSE, max_size=6))
def test_words_depend_only_on_the_normalized_text_and_hashes_only_on_the_word(texts):
    together, pairs = column(*texts), set()
    for row, text in enumerate(texts):
        for alone in (column(text), column(fold_case(text))):
            assert words_of(together, row) == words_of(alone, 0)
            assert hashes(together, row) == hashes(alone, 0)
        pairs |= set(zip(words_of(together, row), hashes(together, row), strict=True))
    assert len(pairs) == len(dict(pairs)) == len({word_hash for _, word_hash in pairs})


@settings(deadline=None)
@given(ASCII)
def test_the_kernel_normalizes_ascii_as_python_does(text):
    words = column(text).words
    assert words.letters[: words.bounds[1, 1]].tobytes().decode() == fold_case(text)


def test_hashes_are_those_that_stored_matrices_hold():
    assert hashes(column("watch watchco.com"), 0) == [-3422944161974821904, 130220469829917110]


def test_a_long_word_hashes_as_stored_matrices_hold_it():
    words = " ".join("abcdefghijklmnopqrstuvwxyz"[:size] for size in (8, 9, 16, 17, 26))
    assert hashes(column(words), 0) == [
        7131671811655741485,
        9155810094271991045,
        -4298041526510397810,
        842379799802158618,
        5560672932374467757,
    ]


@settings(deadline=None)
@given(st.lists(st.lists(PIECES, max_size=12).map("".join), max_size=4))
def test_plain_texts_split_as_a_regular_expression_splits_them(texts):
    found = column(*texts, "x" * 40)  # only texts far from the end are read in whole blocks
    for row, text in enumerate(texts):
        words = re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", text.lower())
        kept = [word for word in words if len(word) <= 64 and word not in STOP_WORDS.split()]
        assert words_of(found, row) == kept
        start, stop = found.words.bounds[found.words.text_of[row] :][:2, 1]
        assert found.words.letters[start:stop].tobytes().decode() == fold_case(text)


def test_only_texts_beyond_ascii_are_normalized_in_python(monkeypatch):
    seen = []
    monkeypatch.setattr(tokens, "fold_case", lambda text: seen.append(text) or fold_case(text))
    texts = column("Red", "\ufdfa " * 20, "Blue", "CAFÉ")
    assert seen == ["\ufdfa " * 20, "CAFÉ"]
    assert [len(words_of(texts, row)) for row in range(4)] == [1, 80, 1, 1]


def test_a_frames_column_gives_the_words_of_its_strings():
    texts = ["red shoes", None, "Café au lait", "", "red shoes", "a much longer text than the rest"]
    series = pl.concat([pl.Series(["skipped", *texts[:2]]), pl.Series(texts[2:])])[1:]
    found, expected = TextColumn.of_column(series), column(*texts)
    assert [words_of(found, row) for row in range(6)] == [
        words_of(expected, row) for row in range(6)
    ]


def test_repeated_texts_are_tokenized_once_and_taken_by_row():
    texts = column("red", "blue", "red")
    assert len(texts.words.tokens) == 2
    assert [words_of(texts.take(np.array([2, 1])), row) for row in (0, 1)] == [["red"], ["blue"]]


def test_an_index_outside_the_distinct_texts_is_refused():
    assert words_of(TextColumn.of_distinct(Strings.of(["x", "y"]), np.array([1])), 0) == ["y"]
    with pytest.raises(IndexError):
        TextColumn.of_distinct(Strings.of(["x"]), np.array([1]))


def test_absent_and_null_columns_have_no_words():
    texts = AdTexts.of_frame(pl.DataFrame({"query": ["x"], "title": [None]}))
    assert (words_of(texts.query, 0), words_of(texts.title, 0), words_of(texts.description, 0)) == (
        ["x"],
        [],
        [],
    )
