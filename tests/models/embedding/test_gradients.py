"""The kernels against the losses written out plainly and differentiated numerically."""

import numpy as np
import pytest

from clickloom_models.embedding import state
from clickloom_models.embedding.jmv import SCALAR_RATE
from clickloom_models.embedding.model import MEAN_RATE_FACTOR, Embedding
from clickloom_models.embedding.optimizer import DAMPING
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.embedding.word2vec import Sampling, noise_rows, train_word2vec
from tests.models.embedding.topics import texts

DIMENSION, RATE, ETA = 20, 0.4, 0.2
DIMENSIONS = DIMENSION, 100  # the default has code of its own
ROWS = [
    ("metal watch", "steel clock sale", "free strap", True),
    ("metal", "red shoes", "", False),
    ("red watch clock", "", "steel", False),
    ("watch", "steel", "sale shoes", True),
]
WORDS = sorted({word for row in ROWS for text in row[:3] for word in text.split()})


def logistic(logit):
    return 1 / (1 + np.exp(-logit))


def log_loss(y, logit):
    return -np.log(logistic(logit)) if y else -np.log(1 - logistic(logit))


def jmv(y, a, b):  # equation 10
    return log_loss(y, a.mean(axis=0) @ b.mean(axis=0))


def jiwv(y, a, b):  # equation 7
    return sum(log_loss(y, first @ second) for first in a for second in b)


def rows(text):
    return [WORDS.index(word) for word in text.split()]


def paper_loss(component, query, title, description, y):  # equations 6, 8 and 9
    parts = [rows(part) for part in (title, description) if part]
    return lambda w: (1 if y else ETA) * sum(component(y, w[rows(query)], w[p]) for p in parts)


def gradient(loss, w):
    steps = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
    return np.array([loss(w + step) - loss(w - step) for step in steps]).reshape(w.shape) / 2e-6


class Subject:
    """A model that knows WORDS, with vectors long enough that the sigmoids matter."""

    def __init__(self, dimension=DIMENSION, **options):
        fixed = {"dimension": dimension, "learning_rate": RATE, "negative_weight": ETA}
        self.model = Embedding(EmbeddingOptions(min_count=1, capacity=16, **fixed, **options))
        self.model.observe(texts((" ".join(WORDS), "", "")).query)
        self.rows = self.model.state.vectors[: len(WORDS)]
        self.vectors = self.rows[:, state.VECTOR : state.VECTOR + dimension]
        self.vectors *= 4
        self.model.state.duals[:, 0] *= 4

    def learn(self, *row, position=1):
        self.model.learn(texts(row[:3]), np.array([row[3]]), np.array([position]))


@pytest.mark.parametrize("component", [jmv, jiwv])
@pytest.mark.parametrize(("optimizer", "l1"), [("adagrad", 0), ("rda", 0), ("rda", 0.01)])
def test_training_follows_the_gradient_of_the_papers_loss(component, optimizer, l1):
    subject = Subject(method=component.__name__, loss="paper", optimizer=optimizer, l1=l1)
    rate = RATE * (MEAN_RATE_FACTOR if component is jmv else 1)
    start = w = subject.vectors.astype(float)
    sums, squares, updates = np.zeros_like(w), np.zeros_like(w), np.zeros((len(w), 1))
    for row in ROWS * 2:
        g = gradient(paper_loss(component, *row), w)
        sums, squares = sums + g, squares + g * g
        updates[rows(" ".join(row[:3]))] += 1
        if optimizer == "adagrad":
            w = w - rate * g / np.sqrt(DAMPING + squares.sum(axis=1, keepdims=True))
        else:
            shrunk = np.sign(sums) * np.maximum(abs(sums) - l1 * updates, 0)
            w = start - rate * shrunk / np.sqrt(DAMPING + DIMENSION * squares)
        subject.learn(*row)
        np.testing.assert_allclose(subject.vectors, w, atol=1e-5)
    assert abs(w - start).max() > 0.01


@pytest.mark.parametrize("dimension", DIMENSIONS)
@pytest.mark.parametrize("y", [False, True])
def test_calibrated_training_follows_the_gradient_of_its_loss(y, dimension):
    subject, row = Subject(dimension), ("metal watch", "steel watch sale", "free metal")
    scalars = [state.QUERY_BIAS, state.AD_BIAS, state.MATCH, state.MATCH + 2]
    subject.rows[:, scalars] = np.random.default_rng(0).normal(0, 0.5, (len(WORDS), 4))
    shared = subject.model.state.shared
    shared[[state.BIAS, state.ANY_MATCH, state.OFFSETS + 2]] = -1, 0.25, -0.5

    def loss(w):
        q, t, d = (w[rows(text)].sum(axis=0) / np.sqrt(len(rows(text))) for text in row)
        repeated = w[rows("watch")[0], 2] + 0.25 + w[rows("metal")[0], 3]
        logit = -1 - 0.5 + q[0] + t[1] + d[1] + repeated + q[4:] @ (t + d)[4:]
        return (1 if y else ETA) * log_loss(y, logit)

    w = np.hstack([subject.rows[:, scalars], subject.vectors]).astype(float)
    g = gradient(loss, w)
    subject.learn(*row, y, position=2)
    expected = w[:, :4] - SCALAR_RATE * g[:, :4] / np.sqrt(1 + g[:, :4] ** 2)
    np.testing.assert_allclose(subject.rows[:, scalars], expected, atol=1e-5)
    once = rows("steel sale free")  # a repeated word takes a step for each use
    expected = w[:, 4:] - RATE * g[:, 4:] / np.sqrt(DAMPING + (g[:, 4:] ** 2).sum(1, keepdims=True))
    np.testing.assert_allclose(subject.vectors[once], expected[once], atol=1e-5)
    assert (shared[state.OFFSETS + 2] > -0.5) == y and shared[state.OFFSETS] == 0


@pytest.mark.parametrize("dimension", DIMENSIONS)
@pytest.mark.parametrize("method", ["cbow", "skipgram"])
def test_word2vec_follows_the_gradient_of_equations_4_and_5(method, dimension):
    subject = Subject(dimension, method=method, window=1, negatives=1)
    sentence, negative = rows("metal watch sale"), rows("shoes")[0]
    w, squares = subject.vectors.astype(float), np.zeros((len(WORDS), 1))
    for at, word in enumerate(sentence):
        context = sentence[max(at - 1, 0) : at] + sentence[at + 1 : at + 2]

        def loss(w, word=word, context=context):
            if method == "cbow":
                mean = w[context].mean(axis=0)
                return log_loss(1, w[word] @ mean) + log_loss(0, w[negative] @ mean)
            true = sum(log_loss(1, w[word] @ w[other]) for other in context)
            return true + log_loss(0, w[word] @ w[negative])

        g = gradient(loss, w)
        squares += (g * g).sum(axis=1, keepdims=True)
        w = w - RATE * g / np.sqrt(DAMPING + squares)
    model, given = subject.model, texts(("metal watch sale", "", ""))
    bags = model._bags(given.query.words, given.title.words, given.description.words)
    sampling = Sampling(np.array([negative], np.int32), 0, False, method == "skipgram")
    train_word2vec(model.state, model._rule, bags, sampling)
    np.testing.assert_allclose(subject.vectors, w, atol=1e-5)


def test_negatives_are_drawn_by_count_to_the_three_quarters():
    counts = np.array([1, 16, 81, 10_000])
    drawn = np.bincount(np.concatenate([noise_rows(counts, seed) for seed in range(2000)]))
    np.testing.assert_allclose(drawn / drawn.sum(), np.array([1, 8, 27, 1000]) / 1036, rtol=0.25)


def test_the_papers_similarities_are_those_of_the_mean_vectors():
    subject = Subject(loss="paper")
    subject.learn(*ROWS[0])
    q, t, d = (subject.vectors[rows(text)].mean(axis=0) for text in ROWS[0][:3])
    cosines = [q @ part / np.linalg.norm(q) / np.linalg.norm(part) for part in (t, d)]
    sigmoids = [logistic(q @ t), logistic(q @ d)]
    expected = [*cosines, sum(cosines), *sigmoids, sum(sigmoids)]
    actual = subject.model.similarities(texts(ROWS[0][:3]))[:, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("before", [0, 14, 15, 16, 31, 32])
def test_a_repeated_word_counts_wherever_it_stands_and_only_in_its_own_text(before):
    subject = Subject()
    subject.learn(*ROWS[0])
    subject.rows[:], subject.model.state.shared[:] = 0, 0
    subject.rows[rows("watch"), state.MATCH] = 1
    titles = "sale " * before + "red", "watch", "sale " * before + "watch"
    chances = subject.model.similarities(texts(*(("watch", title, "") for title in titles)))[3]
    np.testing.assert_allclose(chances, logistic(np.array([0, 1, 1])), atol=1e-6)
