from math import nan

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from clickloom_models.strings import Strings
from clickloom_models.text.lexical import LEXICAL_FEATURES, lexical_features
from clickloom_models.text.normalize import normalize
from clickloom_models.text.tokens import AdTexts, TextColumn
from tests.models.text.words import words_of

TEXT = st.none() | st.lists(st.sampled_from(["red", "Reds", "the", "tv", " ", " ", "手表"])).map(
    "".join
)


def features(rows):
    query, title, description, url = (TextColumn.of(Strings.of(c)) for c in zip(*rows, strict=True))
    return lexical_features(AdTexts(query, title, description), url).T


def plain(query, *parts):
    def words(text):
        return words_of(TextColumn.of(Strings.of([text])), 0)

    query, asked = normalize(query or ""), words(query)
    trigrams = {w.encode()[at : at + 3] for w in asked for at in range(len(w.encode()) - 2)}
    values = [len(query.split()), len(query)] if query else [nan, nan]
    for number, part in enumerate(normalize(part or "") for part in parts):
        if not asked or not part:
            values += [nan] * 3
            continue
        overlap = sum(word in (part if number == 2 else words(part)) for word in asked)
        shared = sum(trigram in part.encode() for trigram in trigrams)
        share = overlap / len(asked)
        values += [overlap, share, shared / len(trigrams) if trigrams else share]
    return values


def test_a_worked_example():
    row = ("the Metal watch", "Steel watches", "A metal strap", "watchco.com/steel")
    assert dict(zip(LEXICAL_FEATURES, features([row])[0], strict=True)) == {
        "query_words": 3,
        "query_characters": 15,
        "title_word_overlap": 0,
        "title_word_share": 0,
        "title_character_overlap": 0.5,
        "description_word_overlap": 1,
        "description_word_share": 0.5,
        "description_character_overlap": 0.5,
        "url_word_overlap": 1,
        "url_word_share": 0.5,
        "url_character_overlap": 0.5,
    }


@settings(deadline=None)
@given(st.lists(st.tuples(TEXT, TEXT, TEXT, TEXT), min_size=1, max_size=5))
def test_the_kernel_agrees_with_the_plain_definition(rows):
    np.testing.assert_allclose(features(rows), [plain(*row) for row in rows], rtol=1e-6)


def test_a_query_with_more_trigrams_than_the_table_holds_still_matches_itself():
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (100, 60))
    text = " ".join(map("".join, letters))
    assert features([(text,) * 4])[0, 2:].tolist() == [100, 1, 1] * 3
