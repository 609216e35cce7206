import numba
import numpy as np

from clickloom_models.embedding.jmv import train_jmv
from clickloom_models.embedding.labels import Labels
from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.embedding.similarity import Matrix, _drop_unsound
from clickloom_models.strings import Strings
from clickloom_models.text.tokens import TextColumn
from tests.models.embedding.topics import texts


def observe(model, *words):
    model.observe(TextColumn.of(Strings.of(words)))


def vocabulary(model):
    return [model.spell(row) for row in range(len(model))]


def vector(model, word):
    return model.state.vectors[vocabulary(model).index(word)]


def test_a_word_enters_when_its_count_over_all_batches_reaches_the_minimum():
    model = Embedding(EmbeddingOptions(min_count=5, capacity=16))
    observe(model, "x", "x y", "x x")
    assert vocabulary(model) == []
    observe(model, "x")
    assert vocabulary(model) == ["x"]


def test_a_word_rare_in_every_batch_enters_through_a_flood_of_others():
    model = Embedding(EmbeddingOptions(min_count=20, capacity=256))
    for batch in range(60):
        observe(model, "steady", *(f"w{batch}x{n}" for n in range(500)))
    assert vocabulary(model) == ["steady"]


def test_stale_words_give_way_and_busy_ones_stay():
    model = Embedding(EmbeddingOptions(min_count=1, capacity=32))
    for batch in range(200):
        observe(model, *(f"w{batch}x{n}" for n in range(4)), "busy")
    words = vocabulary(model)
    assert len(set(words)) == 32 and {"busy", "w199x0"} <= set(words) and "w0x0" not in words
    column = TextColumn.of(Strings.of([" ".join(words)])).words
    assert model._bags(column, column, column).rows[:32].tolist() == list(range(32))


def test_a_reused_row_starts_afresh_and_is_not_trained_as_its_old_word():
    options = EmbeddingOptions(min_count=1, capacity=16)
    model, fresh, old = Embedding(options), Embedding(options), texts(("old", "gone", ""))
    model.train(old, np.array([True]), np.array([1]))
    stale = model._bags(old.query.words, old.title.words, old.description.words)
    for batch in range(20):
        observe(model, *(f"w{batch}x{n}" for n in range(8)))
    labels = Labels(np.array([True]), np.array([1], np.int32))
    train_jmv(model.state, model._rule, stale, labels, model.state.shared)
    assert np.isnan(model.similarities(old)).all()
    observe(fresh, *vocabulary(model))
    for word in vocabulary(model):
        np.testing.assert_array_equal(vector(model, word), vector(fresh, word))


def test_a_row_that_changes_hands_during_scoring_nulls_only_the_impressions_that_use_it():
    model = Embedding(EmbeddingOptions(min_count=1, capacity=16))
    given = texts(("watch", "steel", "old"), ("watch", "gold", "new"))
    model.train(given, np.array([True, False]), np.array([1, 1]))
    bags = model._bags(given.query.words, given.title.words, given.description.words)
    values = model.similarities(given)
    model.state.words[vocabulary(model).index("old")] += 1
    numba.njit(lambda a, b, c: _drop_unsound(a, b, c))(Matrix.of(model.state), bags, values)
    assert np.isnan(values).T.tolist() == [[True] * 6, [False] * 6]
