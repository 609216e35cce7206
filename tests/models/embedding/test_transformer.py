import numpy as np
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.embedding.transformer import EmbeddingTransformer, search_negative_weight
from clickloom_models.errors import ClickloomError
from tests.models.embedding.topics import topic_log

LOG = topic_log(3000)
CLICKED = LOG["clicked"].to_numpy()


def test_its_parameters_are_the_options():
    assert EmbeddingOptions(**EmbeddingTransformer().get_params()) == EmbeddingOptions()
    assert set(EmbeddingTransformer().get_params()) == set(EmbeddingOptions.__struct_fields__)


def test_it_works_in_a_grid_search_on_pandas():
    pipeline = make_pipeline(EmbeddingTransformer(), SimpleImputer(), LogisticRegression())
    grid = {"embeddingtransformer__dimension": np.array([8, 32])}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="roc_auc").fit(LOG.to_pandas(), CLICKED)
    assert search.best_score_ > 0.85


@pytest.mark.filterwarnings("ignore:.*in-sample")
def test_partial_fit_continues_and_fit_starts_again():
    transformer = EmbeddingTransformer().partial_fit(LOG[:200], CLICKED[:200])
    early = transformer.transform(LOG)
    later = transformer.partial_fit(LOG[200:], CLICKED[200:]).transform(LOG)
    assert roc_auc_score(CLICKED, later[:, 5]) > roc_auc_score(CLICKED, np.nan_to_num(early[:, 5]))
    np.testing.assert_array_equal(transformer.fit(LOG[:200], CLICKED[:200]).transform(LOG), early)


def test_fit_transform_of_a_row_ignores_its_label_and_later_ones():
    changed = np.concatenate([CLICKED[:2000], ~CLICKED[2000:]])
    first, second = (EmbeddingTransformer().fit_transform(LOG, y) for y in (CLICKED, changed))
    np.testing.assert_array_equal(first[:2001], second[:2001])
    assert (first[-1] != second[-1]).all()


def test_pandas_output_has_the_feature_names():
    transformer = EmbeddingTransformer().set_output(transform="pandas")
    assert transformer.fit_transform(LOG.to_pandas(), CLICKED).columns[0] == "cosine_title"


@pytest.mark.parametrize(
    ("options", "table", "labels", "message"),
    [
        ({"dimension": 0}, LOG, CLICKED, "dimension"),
        ({}, LOG.drop("query"), CLICKED, "column query"),
        ({}, LOG, CLICKED[1:], "0 or 1 for each"),
        ({}, LOG, CLICKED * 2, "0 or 1 for each"),
        ({}, LOG.with_columns(pl.col("position") - 1), CLICKED, "from 1"),
    ],
)
def test_bad_input_is_refused(options, table, labels, message):
    with pytest.raises(ClickloomError, match=message):
        EmbeddingTransformer(**options).fit(table, labels)


def test_transform_before_fit_is_refused():
    with pytest.raises(NotFittedError):
        EmbeddingTransformer().transform(LOG)


def test_the_search_rejects_a_weight_that_ignores_unclicked_rows():
    search = search_negative_weight(LOG, CLICKED, weights=(1e-6, 0.5))
    assert search.best == 0.5 and search.aucs[0.5] > max(search.aucs[1e-6], 0.85)


@pytest.mark.parametrize("convert", [pl.DataFrame, pl.DataFrame.to_pandas])
def test_fitted_rows_are_marked_and_later_ones_with_the_same_texts_are_not(convert, recwarn):
    log = pl.concat([LOG, LOG]).with_columns(timestamp=pl.int_range(6000).cast(pl.Datetime("ms")))
    transformer = EmbeddingTransformer()
    transformer.fit_transform(convert(log[:1000]), CLICKED[:1000])
    for start in range(1000, 3000, 400):
        transformer.partial_fit(convert(log[start : start + 400]), CLICKED[start : start + 400])
    with pytest.warns(UserWarning, match="500 rows of X are in-sample") as caught:
        transformer.transform(convert(log[2500:]))
    assert caught[0].filename == __file__
    assert transformer.in_sample(convert(log)).tolist() == [True] * 3000 + [False] * 3000
    transformer.transform(convert(log[3000:]))
    assert not recwarn


def test_with_no_times_fitted_rows_are_known_by_their_texts(recwarn):
    transformer = EmbeddingTransformer().fit(LOG[:2000], CLICKED[:2000])
    for rows in (LOG[:2000], LOG[:2000].sample(50, seed=0), LOG):
        with pytest.warns(UserWarning, match="in-sample"):
            transformer.transform(rows)
    texts = LOG.select("query", "title", "description").rows()
    fitted = set(texts[:2000])
    assert transformer.in_sample(LOG).tolist() == [row in fitted for row in texts]
    assert transformer.in_sample(LOG[2000:]).any()
    transformer.transform(LOG[2000:])  # a few repeats are what later traffic has
    assert not recwarn
    assert not transformer.fit(LOG[2000:2010], CLICKED[2000:2010]).in_sample(LOG[:10]).any()
