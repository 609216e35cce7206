import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickloom_models.text.normalize import normalize, normalize_column


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("  Metal \t WATCH\n", "metal watch"),
        ("Straße", "strasse"),
        ("\uff37atch\u3000\u00a0X", "watch x"),
        ("Cafe\u0301", "caf\u00e9"),
        (" ", ""),
        *((f"Men{mark}s", "men's") for mark in "\u2018\u2019`\u00b4\u02bc\u2032\uff07\uff40"),
        ("\u0130stanbul I\u0307zmir", "istanbul izmir"),
        ("\ufeff metal\u200b \u200e wa\u00adtch\ufe0f", "metal watch"),
        ("Cafe\u200d\u0301", "caf\u00e9"),
        ("\u200b", ""),
    ],
)
def test_spellings_of_one_query_become_equal(text, normal):
    assert normalize(text) == normal == normalize(normal)
    assert normalize_column(pl.Series([text])).item() == normal


def test_exactly_the_default_ignorable_characters_are_dropped():
    points = (*range(0xD800), *range(0xE000, 0x20000), *range(0xE0000, 0xE2000))
    characters = pl.Series(map(chr, points))
    ignorable = characters.filter(characters.str.contains(r"\p{Default_Ignorable_Code_Point}"))
    assert [each for each in characters if normalize(f"a{each}b") == "ab"] == ignorable.to_list()


@given(st.lists(st.none() | st.text() | st.text(" \t\x1f\x7fAb`")))
def test_column_agrees_with_single_texts(texts):
    expected = [None if text is None else normalize(text) for text in texts]
    assert normalize_column(pl.Series(texts, dtype=pl.String)).to_list() == expected


def test_long_text_that_neighbouring_rows_share_is_normalized_once(monkeypatch):
    rows, lower = [], pl.series.string.StringNameSpace.to_lowercase
    monkeypatch.setattr(
        pl.series.string.StringNameSpace,
        "to_lowercase",
        lambda self: rows.append(self._s.len()) or lower(self),
    )
    texts = ["A  b" * 500] * 100 + [None] * 3 + ["Straße " * 500] * 100 + ["A  b" * 500]
    assert normalize_column(pl.Series(texts)).to_list() == [t and normalize(t) for t in texts]
    assert rows == [4]
