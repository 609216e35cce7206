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
    ],
)
def test_spellings_of_one_query_become_equal(text, normal):
    assert normalize(text) == normal


@given(st.lists(st.none() | st.text() | st.text(" \t\x1f\x7fAb")))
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
