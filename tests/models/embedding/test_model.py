"""What every method must do."""

import copy
from itertools import product

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from clickloom_models.embedding.corpus import train_on_corpus
from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.optimizer import MAX_SQUARES, MAX_VALUE
from clickloom_models.embedding.options import PAPER, EmbeddingOptions
from clickloom_models.embedding.state import VECTOR
from tests.models.embedding.topics import batch, texts, topic_log

TRAINING, HELD_OUT = topic_log(6000), topic_log(500, seed=1)
METHODS = {
    **{method: {"method": method} for method in ("jmv", "jiwv", "cbow", "skipgram", "pretrained")},
    "paper": PAPER,
}


@pytest.fixture(scope="module")
def generic_vectors(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("vectors") / "generic.vec"
    topics = [[f"{kind}{topic}x{n}" for kind in "qtd" for n in range(5)] for topic in range(4)]
    lines = (" ".join(rng.choice(topics[line % 4], 8)) for line in range(2000))
    train_on_corpus(lines, EmbeddingOptions(dimension=24, capacity=256)).export(path)
    return str(path)


@pytest.fixture(params=METHODS)
def make(request, generic_vectors):
    options = {"dimension": 24, "capacity": 256, **METHODS[request.param]}
    if request.param == "pretrained":
        options["vectors"] = generic_vectors
    return lambda **changes: Embedding(EmbeddingOptions(**options | changes))


def trained(model):
    model.train(*batch(TRAINING))
    return model


@pytest.mark.parametrize("threads", [1, 3])
def test_every_similarity_tells_relevant_ads_from_others(make, threads):
    for feature in trained(make(threads=threads)).similarities(batch(HELD_OUT)[0]):
        assert roc_auc_score(HELD_OUT["relevant"], feature) > 0.9


def test_one_thread_is_deterministic(make):
    np.testing.assert_array_equal(trained(make()).state.vectors, trained(make()).state.vectors)


def test_a_row_scores_the_same_alone_as_in_a_batch(make):
    model, given = trained(make()), batch(HELD_OUT)[0]
    alone = [model.similarities(given.take(slice(row, row + 1))) for row in range(20)]
    np.testing.assert_array_equal(np.hstack(alone), model.similarities(given)[:, :20])


@pytest.mark.parametrize("query", [None, "", "the of", "unheard"])
def test_a_query_with_no_known_word_gives_nulls(make, query):
    model = trained(make())
    assert np.isnan(model.similarities(texts((query, "t0x0", "d0x0")))).all()
    assert model.neighbors(query) == []


def test_sums_add_the_parts_that_exist(make):
    values = trained(make()).similarities(texts(("q0x0", "t0x0", None), ("q0x0", "", "d0x0")))
    assert np.isnan(values).T.tolist() == [[False, True, False] * 2, [True, False, False] * 2]
    np.testing.assert_array_equal(values[[2, 5]], np.nansum([values[[0, 3]], values[[1, 4]]], 0))


def test_a_row_scores_the_same_among_rows_that_share_its_texts(make):
    model = trained(make())
    kinds = ([f"{kind}0x0", f"{kind}1x0 {kind}1x1", "unheard"] for kind in "qtd")
    rows = np.random.default_rng(0).permutation(list(product(*kinds)) * 2).tolist()
    alone = np.hstack([model.similarities(texts(row)) for row in rows])
    np.testing.assert_array_equal(model.similarities(texts(*rows)), alone)


def test_an_empty_batch_changes_nothing(make):
    model = make()
    model.train(*batch(TRAINING[:0]))
    assert model.trained_until_us == 0
    assert model.similarities(batch(TRAINING[:0])[0]).shape == (6, 0)


def test_values_stay_bounded_under_the_largest_rate(make):
    model = trained(make(learning_rate=10))
    assert abs(model.state.vectors[:, VECTOR:]).max() <= MAX_VALUE
    assert abs(model.state.vectors).max() <= MAX_SQUARES
    assert np.isfinite(model.similarities(batch(HELD_OUT)[0])).all()


def test_neighbors_are_of_the_same_topic_and_nearest_first(make):
    words, cosines = zip(*trained(make()).neighbors("Q2X1", 5), strict=True)
    assert {word[1] for word in words} == {"2"}
    assert list(cosines) == sorted(cosines, reverse=True)


def test_exported_vectors_load_with_the_same_cosines(make, tmp_path):
    model, path, given = trained(make()), tmp_path / "out.vec.gz", batch(HELD_OUT)[0]
    model.export(path)
    loaded = make(method="pretrained", vectors=str(path))
    np.testing.assert_allclose(
        loaded.similarities(given)[:3], model.similarities(given)[:3], atol=1e-5
    )


def test_a_deep_copy_goes_on_learning(make):
    model, given = make(), batch(HELD_OUT)[0]
    twin = copy.deepcopy(model)
    np.testing.assert_array_equal(
        trained(twin).similarities(given), trained(model).similarities(given)
    )


def test_labels_of_another_length_are_refused(make):
    with pytest.raises(ValueError, match="same number"):
        make().train(batch(TRAINING)[0], np.ones(3, bool), np.ones(3, np.int32))


def test_pretrained_starts_give_nulls_until_trained_then_cover_unseen_words(generic_vectors):
    model = Embedding(EmbeddingOptions(dimension=24, vectors=generic_vectors))
    given = texts(("q1x0", "t1x0", "d2x0"))
    assert np.isnan(model.similarities(given)).all()
    model.train(texts(("q0x0", "t0x0", "")), np.array([True]), np.array([1]))
    same_topic, other_topic = model.similarities(given)[:2, 0]
    assert same_topic > 0.5 > other_topic


def test_position_is_not_credited_to_the_words_shown_there():
    rng, model = np.random.default_rng(0), Embedding(EmbeddingOptions(capacity=16))
    favoured = rng.random(40_000) < 0.5
    positions = np.where(rng.random(40_000) < np.where(favoured, 0.9, 0.1), 1, 2)
    clicked = rng.random(40_000) < np.where(positions == 1, 0.4, 0.05)
    ads = texts(("watch", "low", ""), ("watch", "high", ""))
    model.train(ads.take(favoured.astype(int)), clicked, positions)
    np.testing.assert_allclose(model.similarities(ads)[3], 0.4, atol=0.07)
